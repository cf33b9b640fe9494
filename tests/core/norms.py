import torch


def total_norm(tensors):
    """`torch.nn.utils.get_total_norm`, which torch 2.4 lacks."""
    norms = [torch.linalg.vector_norm(tensor) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.tensor(0.0)
