"""What a scenario must give: one float32 process that sees the samples of all ranks and passes at once."""

import itertools

import torch

from matrix.distributed.scenario import FIRST_SCALE, OPTIONS, Net, batch, loss_of, snapshot


def expected(scenario, ranks, steps):
    model = Net(seed=0, branches=bool(scenario.side))
    kind = {"FusedSGD": "SGD", "FusedAdam": "AdamW"}.get(scenario.optimizer, scenario.optimizer)
    optimizer = getattr(torch.optim, kind)(model.parameters(), **{"weight_decay": 0.0, **OPTIONS[kind]})
    scale, history = FIRST_SCALE, []
    for step in range(steps):
        optimizer.zero_grad()
        outputs, targets = [], []
        for micro, rank in itertools.product(range(scenario.passes), range(ranks)):
            x, target = batch(step, micro, rank)
            outputs.append(model(x, scenario.uses_side(micro, rank)))
            targets.append(target)
        loss = loss_of(torch.cat(outputs), torch.cat(targets))
        (loss * ranks if scenario.wrapper == "apex_sum" else loss).backward()
        grads = snapshot(p.grad for p in model.parameters())
        if skipped := scenario.overflows(step):
            scale /= 2
        else:
            optimizer.step()
        history.append({"grads": grads, "masters": snapshot(model.parameters()), "scale": scale, "skipped": skipped})
    return history
