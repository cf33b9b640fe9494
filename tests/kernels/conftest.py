import pytest

from shim.kernels import backend as chosen
from shim.kernels import plain
from shim.torch_private import tensors as private
from shim.torch_private import versions


@pytest.fixture(params=["waiting", "as in a capture"])
def waits(request, monkeypatch):
    """Whether the plain path reads flags on the host, or obeys them on the device."""
    if request.param != "waiting":
        monkeypatch.setattr(plain, "may_wait", lambda device: False)


@pytest.fixture(params=["dlpack", "methods"])
def reader(request):
    """How the extension reads tensors. With "methods" it does as on a torch that has no DLPack exchange API."""
    if request.param == "methods":
        assert not chosen.extension.attach(None, private.current_stream)
    yield
    chosen.extension.attach(versions.EXCHANGE_API, private.current_stream)
