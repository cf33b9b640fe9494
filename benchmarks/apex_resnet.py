"""An Apex script that trains ResNet-50 on random images for ever. Time `shim check -m benchmarks.apex_resnet`."""

import argparse

import torch
from apex import amp

from .models import resnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--pixels", type=int, default=224)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = resnet().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1 * args.batch / 256, momentum=0.9, weight_decay=1e-4)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2")

while True:
    images = torch.randn(args.batch, 3, args.pixels, args.pixels, device=device)
    labels = torch.randint(1000, (args.batch,), device=device)
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        scaled_loss.backward()
    optimizer.step()
