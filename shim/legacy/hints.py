"""One line of cause and remedy after an error that no rule can mend."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BURIED_REFUSAL = r"(?s)SHIM_TRUST_CHECKPOINTS=1.*above exception"

#: A pattern for the error's last lines, a name for the docs, and the hint.
HINTS = (
    (
        r"No module named 'pkg_resources'",
        "`import pkg_resources`",
        "Today's setuptools has no pkg_resources. Run `pip install 'setuptools<81'`.",
    ),
    (
        r"No module named 'distutils'",
        "`import distutils`",
        "Python 3.12 dropped distutils. Run `pip install setuptools`, which has a copy.",
    ),
    (
        r"No module named '(aifc|asyn(chat|core)|audioop|cgitb|chunk|crypt|smtpd|sndhdr|sunau|telnetlib|uu|xdrlib)'",
        "`import audioop`, `aifc` and others that Python dropped",
        "Python dropped this module. Use Python 3.11, or install a copy from PyPI.",
    ),
    (
        r"THC?/TH\w*\.(h|cuh)",
        "`THC/THC.h` in an extension",
        "torch 1.11 dropped the TH and THC headers. Port the extension to ATen, or find a newer release of it.",
    ),
    (
        r"(?s)\basync\s*=.*SyntaxError",
        "`.cuda(async=True)`",
        "`async` is a keyword since Python 3.7. Write `non_blocking=True` in its place.",
    ),
    (
        r"torch\.utils\.ffi|'torch\.legacy'|cannot import name 'load_lua'",
        "`torch.utils.ffi`, `load_lua`",
        "torch 1.0 dropped this. Build extensions with `torch.utils.cpp_extension`, and read Lua with torchfile.",
    ),
    (
        r"Legacy autograd function with non-static forward",
        "an `autograd.Function` with state on `self`",
        "torch 1.5 dropped these. Make `forward` and `backward` static methods, and call `apply`.",
    ),
    (
        r"Found dtype Long but expected Float|Float can't be cast to the desired output type Long",
        "labels made by `torch.full(size, 1)`",
        "If the labels come from `torch.full`, it gave floats before torch 1.7. Add `--torch 1.4`. "
        "Otherwise call `.float()` on the integers.",
    ),
    (
        r"used as indices must be long|indices' to have one of the following scalar types|dtype int\S* for index",
        "an index computed with `/`",
        "If the index comes from `/`, that kept integers before torch 1.7. Add `--torch 1.4`.",
    ),
    (
        r"Expected (value argument|parameter \w+) \(.*distribution",
        "a distribution's checks",
        "Distributions check their arguments since torch 1.8. Add `--torch 1.7`.",
    ),
    (
        r"view size is not compatible with input tensor's size and stride",
        "`.view` of a tensor that is not contiguous and shares its memory, such as `weight.data`",
        "Results keep their input's memory order since torch 1.5. To read, write `.reshape` for `.view`. "
        "To write, call `.contiguous()` where the tensor is first made.",
    ),
    (
        r"Inplace update to inference tensor|Inference tensors cannot be saved",
        "a write to such a view of a mask, or its use in a backward pass",
        "If this is a mask's `.view`, shim had to make a read-only copy. Call `.contiguous()` where the mask is made.",
    ),
    (
        r"'Tensor' object has no attribute '(refine_names|align_to|align_as|rename_?|names)'",
        "named tensors",
        "torch has dropped named tensors. Use `permute` and numbered dimensions, or torch 2.11.",
    ),
    (
        r"torch\.distributed\.pipeline\b",
        "`torch.distributed.pipeline`",
        "torch 2.4 dropped it. Use `torch.distributed.pipelining`, or fairscale's Pipe.",
    ),
    (
        r"(read|write)_video.*torchvision|torchvision.*((read|write)_video|VideoReader|io\.video)",
        "torchvision's video functions",
        "torchvision has dropped video decoding. Use TorchCodec, or torchvision 0.24 or older.",
    ),
    (
        r"only 0-dimensional arrays can be converted to Python scalars",
        "`float(array)` with one element",
        "numpy 2.4 refuses this for arrays with dimensions. Write `array.item()`, or run `pip install 'numpy<2.4'`.",
    ),
    (
        r"Python integer -?\d+ out of bounds for",
        "`np.uint8(-1)`, or a small integer array with a large number",
        "numpy 2 neither wraps the number nor widens the array. Cast with `astype`, or run `pip install 'numpy<2'`.",
    ),
    (
        r"module 'numpy' has no attribute '(fv|ipmt|irr|mirr|nper|npv|pmt|ppmt|pv|rate)'",
        "numpy's financial functions",
        "numpy 1.20 moved these to the package numpy-financial.",
    ),
    (
        r"(Subtraction|Negation), the `-` operator, (with|on) .*bool",
        "`-mask`, and `-=` on part of a mask",
        "Comparisons gave uint8 before torch 1.2. Call `.byte()` on the comparison's result.",
    ),
    (
        r"(attribute|import name) 'pstrf'",
        "`torch.pstrf`",
        "torch 1.2 dropped it. Use `torch.linalg.cholesky`, or `scipy.linalg.lapack.dpstrf` for the pivots.",
    ),
    (
        r"(attribute|import name) '_(worker|pin_memory|worker_manager)_loop'",
        "a copy of the data loader that uses its `_worker_loop`",
        "The loader's workers take other arguments today. Use `torch.utils.data.DataLoader` with a `collate_fn`.",
    ),
    (
        r"data type '(Bool|(U?Int|Float|Complex)\d+)' not understood",
        '`dtype="Float32"`',
        "numpy 1.20 dropped the capitalized names of types. Write the name in lower case.",
    ),
    (
        r"only integers, slices .*numpy\.newaxis",
        "a list of slices as an array's index",
        "If the index is a list of slices, numpy 1.23 stopped reading it as a tuple. Write `array[tuple(index)]`.",
    ),
    (
        r"'ast' has no attribute '(Num|Str|Bytes|NameConstant)'|name '(Num|Str|Bytes|NameConstant)' from 'ast'",
        "`ast.Num`, `ast.Str`",
        "Python 3.14 dropped these classes. Use `ast.Constant` and its `value`, or Python 3.13.",
    ),
    (
        r"module 'scipy' has no attribute|import name '\w+' from 'scipy' ",
        "numpy's functions under `scipy`",
        "If numpy has this name, scipy 1.12 dropped its copy. Take it from numpy.",
    ),
    (
        r"allow_pickle=False|contains pickled \(object\) data",
        "`np.load` of pickled objects",
        "Opening it can run any code that is in it. If you trust where it came from, add `--trust-checkpoints`.",
    ),
    (
        _BURIED_REFUSAL,
        "a refused checkpoint, which a library reports as another error",
        "torch.load refused a file, since opening it can run any code that is in it. "
        "If you trust where it came from, add `--trust-checkpoints`.",
    ),
    (
        r"No module named 'transformers\.(modeling|tokenization|configuration)_|import name '\w+' from 'transformers",
        "transformers' old files and classes",
        "The script needs an older transformers. Install the release in its requirements file.",
    ),
)


def hint_for(error: BaseException) -> str | None:
    import re
    import traceback

    # Other errors that were being handled may have nothing to do with this one.
    buried = re.findall(_BURIED_REFUSAL, "".join(traceback.format_exception(error, limit=0)))
    text = "".join([*traceback.format_exception_only(error), *buried])
    return next((hint for pattern, _, hint in HINTS if re.search(pattern, text)), None)


def start() -> None:
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        previous(kind, error, traceback)
        if hint := hint_for(error):
            print(f"shim: {hint}", file=sys.stderr)

    sys.excepthook = excepthook
