"""Pickle this version's whole models and optimizers: `python -m tests.checkpoints.write_pickles`.

A file that has been released is never written again.
"""

import io
import pickle
from pathlib import Path

import torch

import shim as amp
from tests.checkpoints import write

FOLDER = Path(__file__).with_name("pickles")


def dumps(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def main():
    torch.manual_seed(0)
    batches = [(torch.randn(16, 4), 1 + 0.5 * torch.randn(16, 2)) for _ in range(6)]
    cases = {}
    for level in write.LEVELS:
        for name in write.OPTIMIZERS:
            model, optimizer = write.build(name, "cpu")
            write.initialize(model, optimizer, level)
            write.train(model, optimizer, batches[:3])
            case = {"together": dumps((model, optimizer)), "amp": dict(amp.state_dict())}
            case["saved"] = {key: value.clone() for key, value in model.state_dict().items()}
            if name == "SGD":
                with amp.diagnose(model):  # its hooks are pickled too
                    case["model alone"] = pickle.dumps(model)
                case["optimizer alone"] = pickle.dumps(optimizer)
                case["output"] = model.eval()(batches[0][0]).detach()
                model.train()
            write.train(model, optimizer, batches[3:])
            cases[f"{level}-{name}"] = {**case, "model": dict(model.state_dict())}
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{amp.__version__}.pt").open("xb") as file:
        torch.save({"batches": batches, "cases": cases}, file)


if __name__ == "__main__":
    main()
