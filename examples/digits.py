"""Train a small conv net on scikit-learn's digits at several opt levels, written as for Apex."""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import shim as amp  # was: from apex import amp

BATCH = 64


def load(device: str) -> list[torch.Tensor]:
    """Training images, held-out images, training labels, held-out labels."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32").reshape(-1, 1, 8, 8)
    parts = train_test_split(images, labels, test_size=0.3, random_state=0, stratify=labels)
    return [torch.as_tensor(part, device=device) for part in parts]


def conv_net() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(level: str, epochs: int, data: list[torch.Tensor]) -> tuple[float, int]:
    """The held-out accuracy and the number of skipped steps."""
    images, held_out_images, labels, held_out_labels = data
    torch.manual_seed(0)  # every level gets the same weights and batches
    model = conv_net().to(images.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for _ in trange(epochs, desc=level, unit="epoch"):
        for batch in torch.randperm(len(images)).to(images.device).chunk(len(images) // BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 5.0)
            optimizer.step()
        schedule.step()

    model.eval()
    with torch.no_grad():
        correct = (model(held_out_images).argmax(1) == held_out_labels).sum().item()
    return correct / len(held_out_labels), amp.status(optimizer).steps_skipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opt-level", nargs="+", default=["O0", "O1", "O2"], choices=[f"O{n}" for n in range(6)])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")

    data = load(args.device)
    rows = []
    for level in args.opt_level:
        start = time.perf_counter()
        accuracy, skipped = train(level, args.epochs, data)
        rows.append(f"{level:<5}  {accuracy:8.2%}  {time.perf_counter() - start:7.1f}  {skipped:13}")

    print(f"\n{len(data[1])} held-out digits, on {args.device}. Times include start-up costs.")
    print("level  accuracy  seconds  skipped steps", *rows, sep="\n")


if __name__ == "__main__":
    main()
