"""torch, since 1.0."""

from __future__ import annotations

from typing import Any

from ...torch_private import legacy as private
from ...torch_private.script import script_as
from ..forms import positional, renamed
from ..rule import Around, Call, CalledModule, Change, Module, Name, Rule, ShadowedModule
from ..wrapping import on_wrap

on_wrap.append(script_as)


class _KeptZeros(Change):
    def change(self, owner: Any) -> None:
        super().change(owner)
        owner.set_grad_none = False  # what an initialized optimizer goes by, under the name that Apex's have for it


def _both(names: str) -> list[tuple[str, str]]:
    """Each name with its targets as a function and as a method."""
    return [(name, f"torch:{home}{name}") for name in names.split() for home in ("", "Tensor.")]


def _methods(names: str) -> list[str]:
    return [f"torch:Tensor.{name}" for name in names.split()]


def _in_every_spelling(name: str, operator: str, since: str, what: str) -> list[Rule]:
    """A binary operation as a function, a method and an operator, and in place and reflected."""
    spellings = {
        "plain": [f"torch:{name}", *_methods(f"{name} __{operator}__")],
        "reflected": _methods(f"__r{operator}__"),
        "in_place": _methods(f"{name}_ __i{operator}__"),
    }
    return [
        Change(target, since, what, f".results:{name}.{form}")
        for form, targets in spellings.items()
        for target in targets
    ]


_MASKED = [
    *(target for _, target in _both("masked_fill masked_scatter masked_select")),
    *_methods("masked_fill_ masked_scatter_"),
]
_OF_1_0 = "btrifact btrifact_with_info btrisolve gels gesv potrf potri potrs trtrs"
_OF_1_12 = "eig lstsq matrix_rank solve symeig"  # the methods of these names call the functions
_SCHEDULERS = """LRScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR
    LinearLR MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR"""
_COLLECTIVES = ("all_gather", "all_reduce", "broadcast", "reduce")
_SCHEDULER = "torch.optim.lr_scheduler"

_NAMES: list[Rule] = [
    Module("torch._six", "2.0", ".torch_six"),
    ShadowedModule("torch.tensor", "1.9", "torch", "as a module that holds `Tensor`"),
    *(Name(target, since, place) for target, (since, place) in private.MOVED_NAMES.items()),
    *(Name(target, "1.2", lambda marked: marked, "does nothing") for target in private.MARKERS),
    *(
        Name(f"torch.jit:{name}", "2.16", f"torch.jit.{home}:{name}", "as it was")
        for home, names in private.TORCHSCRIPT.items()
        for name in names
    ),
    Name("torch:is_deterministic", "1.12", "torch:are_deterministic_algorithms_enabled"),
    Name("torch:set_deterministic", "1.12", "torch:use_deterministic_algorithms"),
    Name("torch.autograd.gradcheck:zero_gradients", "1.9", ".tensors:zero_gradients"),
    *(
        Name(f"torch.distributed:{name}_multigpu", "2.4", f".collectives:{name}", "with one tensor a process")
        for name in _COLLECTIVES
    ),
    Name("torch.nn.modules.module:ModuleAttributeError", "1.8", "builtins:AttributeError"),
    Name("torch.nn.utils.clip_grad:inf", "2.4", "math:inf"),
    Name("torch.utils.data.dataloader:int_classes", "1.12", ".torch_six:int_classes"),
    Name("torch.utils.data.dataloader:string_classes", "2.0", ".torch_six:string_classes"),
    Name(private.SHARED_BATCHES, "1.1", False, "false, also in a worker"),
    Name("torch.utils.model_zoo:HASH_REGEX", "1.1", "torch.hub:HASH_REGEX"),
    Name("torch.utils.model_zoo:urlparse", "1.1", "urllib.parse:urlparse"),
]

_TENSORS: list[Rule] = [
    Call(
        "torch:Tensor.view",
        "1.7",
        "of a result that used to be contiguous, as in `correct[:k].view(-1)`",
        ".tensors:view",
    ),
    *(Call(target, "2.1", "a uint8 mask", ".masks:masked") for target in _MASKED),
    *(Call(target, "2.1", "a uint8 mask", ".masks:indexed") for target in _methods("__setitem__ index_put_")),
    Call(private.ATTENTION_MASK, "2.0", "a uint8 mask in attention", ".masks:attention"),
    *(
        Call(target, "1.2", "a comparison's result, as in `1 - mask`", ".masks:as_numbers")
        for target in _methods("__rsub__ __sub__")
    ),
    *(
        Call(target, "1.2", "a comparison's result", ".masks:as_numbers")
        for _, target in _both("argmax argmin sub topk")
    ),
    *(Call(target, "1.2", "a comparison's result", ".masks:subtract") for target in _methods("__isub__ sub_")),
    *(
        Call(target, "1.2", "a uint8 mask into a comparison's result", ".masks:combined")
        for target in _methods("__iand__ __ior__ __ixor__")
    ),
    *(Call(target, "1.7", "integers", ".tensors:divide_in_place") for target in _methods("__itruediv__ div_")),
    *(Call(f"torch:{name}", "1.11", "no `steps`", ".tensors:hundred_steps") for name in ("linspace", "logspace")),
]

_MATHEMATICS: list[Rule] = [
    *(Name(target, "1.2", f".linalg:{name}") for name, target in _both(_OF_1_0)),
    Name("torch:btriunpack", "1.2", "torch:lu_unpack"),
    *(Name(f"torch:{name}", "2.0", f".linalg:{name}", stub=True) for name in _OF_1_12.split()),
    *(Name(f"torch:{name}", "2.14", f".linalg:{name}", stub=True) for name in ("cholesky", "qr")),
    CalledModule("torch:fft", "1.8", "called as a function", ".fourier:fft"),
    Name("torch:Tensor.fft", "1.8", ".fourier:fft"),
    *(Name(target, "1.8", f".fourier:{name}") for name, target in _both("ifft irfft rfft")),
    Call("torch:stft", "2.0", "no `return_complex`", ".fourier:stft"),
    Call("torch:istft", "2.0", "a real tensor", ".fourier:istft"),
]

_TRAINING: list[Rule] = [
    Around("torch:load", "2.6", "plain data, such as a Namespace or numpy values", ".checkpoints:load"),
    Call(f"{private.CONVOLUTION}.__init__", "1.7", "no `padding_mode`, or `'zero'`", ".layers:convolution"),
    Name("torch.nn:Conv2d.conv2d_forward", "1.5", ".layers:conv2d_forward"),
    Call("torch.nn:RNNBase.__init__", "2.4", "numpy integers as sizes", ".layers:recurrent"),
    *(
        Name(f"torch.nn:RNNCellBase.check_forward_{name}", "1.12", f".layers:check_{name}")
        for name in ("hidden", "input")
    ),
    Call("torch.nn:ParameterList.__init__", "1.12", "`parameters=`", renamed(parameters="values")),
    Call("torch.nn.functional:binary_cross_entropy", "1.7", "a target of another shape", ".layers:same_shape"),
    Call("torch.optim:Adam.__init__", "2.11", "an int in `betas`, also for AdamW", ".optim:float_betas"),
    *(
        Call(f"{_SCHEDULER}:{name}.__init__", "2.7", "`verbose`, which prints nothing", ".optim:verbose")
        for name in _SCHEDULERS.split()
    ),
    Name(f"{_SCHEDULER}:LRScheduler.verbose", "2.7", False, "false, unless given"),
    Name(f"{_SCHEDULER}:LRScheduler.print_lr", "2.7", ".optim:print_lr"),
    Name(f"{_SCHEDULER}:SAVE_STATE_WARNING", "1.8", ".optim:SAVE_STATE_WARNING"),
    Name("torch.optim.sgd:required", "2.4", "torch.optim.optimizer:required"),
    Name(f"{private.LOADER_ITERATOR}.next", "1.13", lambda iterator: next(iterator)),
    Call("torch.utils.data:DataLoader.__init__", "2.0", "`prefetch_factor=2` with no workers", ".data:loader"),
    Around("torch.utils.data:Sampler.__init__", "2.11", "a `data_source`", ".data:sampler"),
    Call(
        "torch.autograd:gradcheck",
        "2.0",
        "positional tolerances",
        positional("func inputs eps atol rtol raise_exception"),
    ),
    Call("torch.autograd.profiler:profile.__init__", "2.14", "`use_cuda=`", ".tools:use_cuda"),
    *(
        Call(f"torch.utils.cpp_extension:{name}_paths", "2.11", "`cuda=`", ".tools:for_cuda")
        for name in ("include", "library")
    ),
]

_RESULTS: list[Rule] = [
    Change("torch:Tensor.__invert__", "1.2", "`~` swaps 0 and 1 in a uint8 mask", ".results:invert"),
    *_in_every_spelling("add", "add", "1.2", "the sum of two comparisons counts to 2"),
    *(
        Change(f"torch.nn.functional:{name}", "1.3", "`align_corners` is true", f".results:{name}")
        for name in ("affine_grid", "grid_sample")
    ),
    Change("torch:full", "1.7", "a float tensor, whatever the fill value", ".results:full"),
    *_in_every_spelling("div", "truediv", "1.7", "integers give integers"),
    Change(f"{_SCHEDULER}:ReduceLROnPlateau.__init__", "1.7", "`verbose` follows `patience`", ".optim:early_verbose"),
    Change("torch.distributions:Distribution.__init__", "1.8", "arguments are not checked", ".results:unchecked"),
    *_in_every_spelling("floor_divide", "floordiv", "1.13", "rounds towards zero"),
    Change("torch.nn:Module.zero_grad", "2.0", "keeps zeros, and not None", ".results:zero_grad"),
    _KeptZeros("torch.optim:Optimizer.zero_grad", "2.0", "keeps zeros, and not None", ".results:zero_grad"),
]

RULES = [*_NAMES, *_TENSORS, *_MATHEMATICS, *_TRAINING, *_RESULTS]
