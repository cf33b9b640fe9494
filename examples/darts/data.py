"""scikit-learn's digits, which need no download, as batches for a search."""

from __future__ import annotations

import torch
from sklearn.datasets import load_digits
from torch import Tensor

Batch = tuple[Tensor, Tensor]  #: images, labels


def halves(size: int, device: str) -> tuple[Batch, Batch]:
    """The digits at `size` pixels a side: one half to train the weights, and one to train the architecture."""
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)
    images = torch.nn.functional.interpolate((images - images.mean()) / images.std(), size, mode="bilinear")
    images, labels = images.to(device), torch.tensor(labels, device=device)
    return (images[1::2], labels[1::2]), (images[:-1:2], labels[:-1:2])


def batches(data: Batch, size: int, seed: int) -> list[Batch]:
    """One shuffled epoch of equal batches."""
    images, labels = data
    if not 2 <= size <= len(labels):
        raise ValueError(f"A batch of {size} is not possible. Choose a size from 2 to {len(labels)}.")
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed)).to(labels.device)
    return [(images[rows], labels[rows]) for rows in order.split(size) if len(rows) == size]
