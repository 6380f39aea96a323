"""MONAI's loader, with two random crops of each scan. Scan 5 holds label 4 of 3."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.transforms import Compose, EnsureTyped, RandSpatialCropSamplesd

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

scans = [{"image": torch.rand(1, 64, 64, 64), "label": torch.randint(0, 3, (1, 64, 64, 64)).float()} for _ in range(8)]
scans[5]["label"][0, 28:36, 28:36, 28:36] = 2 if FIXED else 4
keys = ["image", "label"]
crop = Compose([EnsureTyped(keys), RandSpatialCropSamplesd(keys, (48, 48, 48), num_samples=2, random_size=False)])
model = nn.Conv3d(1, 3, 1).to(device)
criterion = DiceLoss(to_onehot_y=True, softmax=True)
for batch in DataLoader(Dataset(scans, crop), batch_size=2):
    loss = criterion(model(batch["image"].to(device)), batch["label"].to(device))
    loss.backward()
    print(loss.item(), flush=True)
