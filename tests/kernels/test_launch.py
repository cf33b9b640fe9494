"""What the extension asks of CUDA's driver, shown with a stand-in: old drivers and second GPUs are rarely at hand."""

import ctypes
import itertools
import types
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

import pytest
import torch

from shim.kernels import backend as chosen
from shim.kernels import gpu
from shim.kernels.nvrtc import Binary
from shim.torch_private import tensors as private
from shim.torch_private import versions

INDICES = itertools.count(1000)  # the extension opens each device once
STREAM = 77


class Driver:
    """Device n's context is n. Keeps the calling thread's stack of contexts, and a list of the launches."""

    def __init__(self, version, contexts):
        self.contexts, self.retained, self.kernels, self.launches, self.status = list(contexts), [], [], [], 0
        number, handle = POINTER(c_int), POINTER(c_void_p)
        for name, arguments, action in [
            ("cuDriverGetVersion", [number], lambda out: put(out, version)),
            ("cuDeviceGet", [number, c_int], put),
            ("cuDevicePrimaryCtxRetain", [handle, c_int], lambda out, n: put(out, n) or self.retained.append(n)),
            ("cuCtxGetCurrent", [handle], lambda out: put(out, self.contexts[-1] if self.contexts else None)),
            ("cuCtxPushCurrent_v2", [c_void_p], self.contexts.append),
            ("cuCtxPopCurrent_v2", [handle], lambda out: put(out, self.contexts.pop())),
            ("cuThreadExchangeStreamCaptureMode", [number], lambda mode: None),
            ("cuModuleLoadData", [handle, c_char_p], lambda out, image: put(out, 1)),
            ("cuModuleGetFunction", [handle, c_void_p, c_char_p], self.get_function),
            ("cuLaunchKernel", [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p], self.launch),
            ("cuGetErrorString", [c_int, POINTER(c_char_p)], lambda status, out: put(out, b"out of luck")),
        ]:
            setattr(self, name, ctypes.CFUNCTYPE(c_int, *arguments)(lambda *a, action=action: action(*a) or 0))

    def get_function(self, out, module, symbol):
        self.kernels.append(symbol.decode())
        put(out, len(self.kernels))

    def launch(self, function, blocks, *rest):
        self.launches.append((self.kernels[function - 1], blocks, self.contexts[-1], rest[-3]))
        return self.status


def put(out, value):
    out[0] = value


@pytest.fixture
def count_on():
    """Counts on a new pretended GPU, and returns its index."""

    def count(driver, tensors, calls=1):
        index = next(INDICES)
        compiler = types.SimpleNamespace(long_arguments=True, binary=lambda kernel: Binary(kernel.encode(), b""))
        chosen.extension.attach_gpus(lambda index: gpu.Gpu(driver, index, compiler))
        kind = type("OnGpu", (torch.Tensor,), {"is_cuda": True, "get_device": lambda self: index})
        counters = [torch.zeros(1).as_subclass(kind)] * tensors
        for _ in range(calls):
            assert chosen.extension.apply("count", index, [counters], (), *[None] * 5) == ([], None)
        return index

    chosen.extension.attach(None, lambda index: STREAM)
    yield count
    chosen.extension.attach(versions.EXCHANGE_API, private.current_stream)
    chosen.extension.attach_gpus(chosen._open_gpu)


@pytest.mark.parametrize("before", [[], [5]], ids=["no context", "another GPU's"])
def test_only_the_tensors_gpu_is_touched_and_a_kernel_is_loaded_once(count_on, before):
    index = count_on(driver := Driver(13000, before), tensors=3, calls=2)
    assert [launch[1:] for launch in driver.launches] == [(3, index, STREAM)] * 2
    assert (driver.retained, driver.contexts, len(driver.kernels)) == ([index], before, 1)


@pytest.mark.parametrize(("version", "table", "blocks"), [(12000, 3840, [160, 160, 80]), (12010, 32512, [400])])
def test_a_driver_without_long_arguments_gets_several_short_tables(count_on, version, table, blocks):
    count_on(driver := Driver(version, []), tensors=400)
    assert [launch[1] for launch in driver.launches] == blocks
    assert [f"Table<1, {table}>" in kernel for kernel in driver.kernels] == [True]


def test_a_failed_launch_is_an_error_and_puts_the_context_back(count_on):
    driver = Driver(13000, [5])
    driver.status = 1
    with pytest.raises(RuntimeError, match="CUDA error: out of luck"):
        count_on(driver, tensors=1)
    assert driver.contexts == [5]
