"""A speech decoder has 20 positions, one for every 4 frames. Row 17 has 104 frames."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.positions = nn.Conv1d(6, 8, 4, stride=4), nn.Embedding(20, 8)

    def forward(self, mel):
        hidden = self.down(mel.mT).mT
        return hidden + self.positions(torch.arange(hidden.size(1), device=mel.device))


clips = [torch.randn(104 if n == 17 and not FIXED else 30 + 7 * n % 40, 6) for n in range(24)]
model = Decoder().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for mel in DataLoader(clips, 4, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)):
    loss = model(mel.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
