"""Each rank trains on its own data. With `by-hand`, the script averages the gradients itself, as of old."""

import sys

import torch
import torch.distributed as dist
from apex import amp
from torch import nn

dist.init_process_group("gloo")
by_hand = sys.argv[1] == "by-hand"
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 1))
for weight in model.parameters():
    dist.broadcast(weight.data, 0)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024.0)
if not by_hand:
    model = nn.parallel.DistributedDataParallel(model)
while True:
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    with amp.scale_loss((model(x) - x[:, :1]).square().mean(), optimizer) as scaled_loss:
        scaled_loss.backward()
    for weight in model.parameters() if by_hand else ():
        dist.all_reduce(weight.grad)  # here
    optimizer.step()
