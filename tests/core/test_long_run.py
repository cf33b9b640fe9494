"""Many steps with random overflows."""

import math
import random

import pytest
import torch
from torch import nn

import shim as amp


@pytest.mark.parametrize(("device", "steps"), [("cpu", 400), pytest.param("cuda", 20_000, marks=pytest.mark.gpu)])
def test_finite_weights_flat_memory_and_exact_skips(device, steps, capsys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024)
    amp._amp_state.loss_scalers[0]._scale_seq_len = 20
    x = torch.randn(64, 16, device=device)
    chance, losses, memory = random.Random(0), [], []
    skips, scale, clean = 0, 1024, 0
    for i in range(steps):
        overflows = chance.random() < 0.02
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
            if overflows:
                chance.choice(list(model.parameters())).grad.view(-1)[0].fill_(chance.choice([math.inf, math.nan]))
        amp.clip_grad_norm_(optimizer, 1)
        optimizer.step()
        skips, scale, clean = (skips + 1, scale / 2, 0) if overflows else (skips, scale, clean + 1)
        if clean == 20:
            scale, clean = min(2 * scale, 1024), 0
        if i % 100 == 99:
            losses.append(loss.item())
            memory.append(torch.cuda.memory_allocated() if device == "cuda" else 0)
    assert amp.status(optimizer) == amp.Status(scale, steps - skips, skips, overflows)
    assert capsys.readouterr().out.count("Skipping step") == skips > 0
    assert all(p.isfinite().all() for p in [*model.parameters(), *amp.master_params(optimizer)])
    assert losses[-1] < losses[0] / 4
    assert max(memory) == memory[0]
