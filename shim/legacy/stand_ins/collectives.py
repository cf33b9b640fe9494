"""The collectives that took a list with a tensor for each of a process's GPUs."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def _only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise NotImplementedError(
            "torch has dropped collectives over several GPUs of one process. Start one for each GPU."
        )
    return tensors[0]


def all_gather(output_tensor_lists: Any, input_tensor_list: Any, *args: Any, **kwargs: Any) -> Any:
    return dist.all_gather(_only(output_tensor_lists), _only(input_tensor_list), *args, **kwargs)


def all_reduce(tensor_list: Any, *args: Any, **kwargs: Any) -> Any:
    return dist.all_reduce(_only(tensor_list), *args, **kwargs)


def broadcast(tensor_list: Any, *args: Any, **kwargs: Any) -> Any:
    return dist.broadcast(_only(tensor_list), *args, **kwargs)


def reduce(tensor_list: Any, *args: Any, **kwargs: Any) -> Any:
    return dist.reduce(_only(tensor_list), *args, **kwargs)
