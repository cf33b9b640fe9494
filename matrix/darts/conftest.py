import pytest

from .oracle import without_tf32


@pytest.fixture(autouse=True)
def _exact_float32():
    """O0 is held to float32's results, which TF32 convolutions would blur."""
    with without_tf32():
        yield
