"""A script as people wrote them in 2019. It no longer starts under `python`, and does under `shim run`.

With `--clip`, it also makes a common mistake of that time, for `shim check` to find.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from apex import amp
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--opt-level", default="O2")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--clip", type=float, help="clip the norm of model.parameters(), which is wrong at O2")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = load_digits(return_X_y=True)
images = torch.tensor(images.astype(np.float) / 16).float().to(device)  # numpy 1.24 removed np.float
labels = torch.tensor(labels).to(device)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)

for _ in range(args.epochs):
    for batch in torch.randperm(1536).split(64):
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        if args.clip:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()

correct = model(images[1536:]).topk(3).indices.t().eq(labels[1536:])
print(f"top-3 accuracy {correct[:3].view(-1).sum().item() / len(labels[1536:]):.1%}")  # torch 1.7 broke this view
