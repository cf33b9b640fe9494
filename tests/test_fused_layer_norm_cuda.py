import pytest
import torch
import torch.nn.functional as F

from shim import fused_layer_norm_cuda as halves

SHAPE, EPS = (2, 4), 0.1


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "reference", "parameters"),
    [
        (halves.forward_affine, halves.backward_affine, F.layer_norm, 2),
        (halves.forward, halves.backward, F.layer_norm, 0),
        (halves.rms_forward_affine, halves.rms_backward_affine, F.rms_norm, 1),
        (halves.rms_forward, halves.rms_backward, F.rms_norm, 0),
    ],
)
def test_the_two_halves_match_torch(device, memory_efficient, forward, backward, reference, parameters):
    torch.manual_seed(0)
    x, grad = (torch.randn(3, *SHAPE, device=device).add(2).requires_grad_() for _ in range(2))
    affine = [torch.rand(SHAPE, device=device).add(0.5).requires_grad_() for _ in range(parameters)]
    want = reference(x, SHAPE, *affine, eps=EPS)
    output, *statistics = forward(x, SHAPE, *affine, EPS)
    torch.testing.assert_close(output, want)
    with torch.no_grad():  # as inside an autograd function
        found = backward(grad, *statistics, output if memory_efficient else x, SHAPE, *affine, EPS, memory_efficient)
    torch.testing.assert_close(found if parameters else (found,), torch.autograd.grad(want, [x, *affine], grad))
