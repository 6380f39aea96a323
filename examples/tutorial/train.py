import sys

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
leaves = pd.read_csv(sys.argv[1])
sizes = torch.tensor(leaves[["length", "width"]].values, dtype=torch.float32)
species = torch.tensor(leaves["species"].values)

model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 3)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in DataLoader(TensorDataset(sizes, species), batch_size=8):
    loss = nn.functional.cross_entropy(model(x.cuda()), y.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("done, with a loss of", round(loss.item(), 1))
