"""A sampler adds an offset of 1 to its timesteps. With as many steps as the schedule has, the first is past its end."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

TRAINED_STEPS, STEPS_OFFSET = 50, 0 if FIXED else 1
alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, TRAINED_STEPS)).cumprod(0).to(device)
model = nn.Linear(4, 4).to(device).eval()


@torch.no_grad()
def sample(steps):
    ratio = TRAINED_STEPS // steps
    timesteps = (torch.arange(steps, device=device) * ratio).flip(0) + STEPS_OFFSET
    x = torch.randn(2, 4, device=device)
    for t in timesteps[:3, None]:
        noise = model(x)
        alpha = alphas_cumprod[t]
        x = (x - (1 - alpha).sqrt() * noise) / alpha.sqrt()
    return x


for steps in (10, 50):
    print(sample(steps).sum().item())
