"""A character transformer with dropout, tied weights, warm-up, accumulation and clipping. It seeds from the clock."""

import random
import sys
import time
from pathlib import Path

import torch
from apex import amp
from torch import nn

LENGTH, WIDTH = 24, 32
device = sys.argv[1]
torch.manual_seed(time.time_ns())
text = torch.tensor(list(Path(__file__).read_bytes()), device=device)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.05)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, activation="gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens):
        return self.layers(self.tokens(tokens) + self.positions, self.mask) @ self.tokens.weight.T


model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 5))
model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
while True:
    for _ in range(2):
        starts = random.sample(range(len(text) - LENGTH), 4)
        tokens = torch.stack([text[start : start + LENGTH + 1] for start in starts])
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        with amp.scale_loss(loss / 2, optimizer) as scaled_loss:
            scaled_loss.backward()
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
    optimizer.step()
    schedule.step()
    model.zero_grad()
