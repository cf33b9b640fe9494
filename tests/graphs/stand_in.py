"""A CUDA graph's behaviour on the CPU: fixed buffers, no Python in a replay, and memory shared within a pool."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def on_same_memory(tensor):
    """Like a kernel's pointer: blind to later changes of the tensor, and invisible to autograd."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    """Records operations. They do run, so all that they wrote is put back or spoiled afterwards."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.steps, self.own, self.before = pool, [], {}, {}
        self.replays = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = tensors_in((args, kwargs))
        if op is torch.ops.aten._local_scalar_dense.default and address(args[0]) in self.own:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in operands:
            if address(tensor) not in self.own and address(tensor) not in self.before:
                self.before[address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = op(*args, **(kwargs or {}))
        known = set(map(address, operands))
        made = {i: on_same_memory(t) for i, t in enumerate(tensors_in(result)) if address(t) not in known}
        self.own.update((address(tensor), tensor) for tensor in made.values())
        if "empty" in op.__name__:
            return result.zero_()
        if made or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self.steps.append((op, *tree_map_only(torch.Tensor, on_same_memory, (args, kwargs or {})), made))
        return result

    def undo(self):
        for storage, content in self.before.values():
            storage.copy_(content)
        self.before.clear()
        self.spoil()

    def spoil(self):
        for tensor in self.own.values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)

    def replay(self):
        self.replays += 1
        place = self.pool.index(self)
        for other in self.pool[: max(place - 1, 0)] + self.pool[place + 2 :]:  # a neighbour may be its other half
            other.spoil()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, made in self.steps:
                results = tensors_in(op(*args, **kwargs))
                for i, buffer in made.items():
                    buffer.copy_(results[i])


class CpuAsGpu:
    device, name, generator = torch.device("cpu"), "stand-in", torch.default_generator
    borrow = staticmethod(on_same_memory)
    side_stream = contextlib.nullcontext
    new_pool = list

    def capture(self, work, pool):
        graph, state = Graph(pool), torch.get_rng_state()
        try:
            with graph:
                result = work()
        finally:
            graph.undo()
            torch.set_rng_state(state)
        pool.append(graph)
        return graph.replay, result

    def current_stream(self):
        return 0

    def release_unused_memory(self):
        pass

    def free_bytes(self):
        return 1 << 30

    def reserved_bytes(self):
        return 0
