import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from shim.core import casts
from shim.core.casts import operators

HALF = """
F.conv3d(a[None, None, None], b[None, None, None]); F.conv_transpose1d(a[None], b[:, :, None])
F.conv_transpose3d(a[None, None, None], b[None, None, None]); F.conv_tbc(a[None], b[None], b[0])
F.conv2d(a[None, None], b[None, None, :3, :3], padding="same"); torch.conv1d(a[None], b[:, :, None])
torch.addmv(b[0], a, b[0]); a[0].addmv(b, b[0]); torch.addbmm(b, a[None], b[None]); a.addbmm(b[None], b[None])
a.addr(b[0], b[0]); a.mv(b[0]); a.mm(b); a.matmul(b[0]); a[0] @ b[0]; a[None].bmm(b[None]); a.addmm(b, b, beta=2)
"""
FLOAT = """
torch.std(a); a.std(0); torch.std(a, 0, False); torch.var(a, dim=1, keepdim=True); a.var(correction=0)
torch.sum(a, 0); a.sum((0, 1)); torch.prod(a, 1); torch.cumsum(a, 1); torch.cumprod(a, 1)
torch.norm(a); torch.norm(a, 1); a.norm(2, 1); a.norm(p="fro"); a.norm(float("inf")); torch.dist(a, a, 1)
torch.pow(a, a); torch.pow(2, a); a.pow(b); a ** 0.5; a ** a[0, 0]; 1 / a; torch.renorm(a, 2, 0, 1.0)
F.interpolate(a[None], size=2, mode="area"); F.interpolate(a[None], size=8, mode="linear")
F.interpolate(a[None, None], size=8, mode="bicubic"); F.interpolate(a[None, None, None], size=3, mode="trilinear")
F.multilabel_margin_loss(a, t.expand(4, 4)); F.cross_entropy(a, b); F.cross_entropy(a, t, weight=b[0])
F.cross_entropy(a[None, :, :, None], t[None, :, None]); F.nll_loss(a, t, weight=b[0]); F.layer_norm(a, (4,))
F.group_norm(a, 2); F.softmax(a, 0); a.log_softmax(0); F.ctc_loss(a[:, None], t[None, 1:3], t[3:], t[2:3])
"""
PROMOTE = """
F.bilinear(a, a, b[None]); torch.bilinear(a, b, b[None], None); a[0].dot(b[0]); torch.vdot(a[0], b[0])
a[:, :3].cross(b[:, :3], dim=1); a.atan2(b); a.addcmul(b, b); a.addcdiv(a, b); torch.add(a, b); a.div(b); b - a
torch.cat((b, a), 1); torch.stack((b, a), 1); a.scatter_add(0, t[None], b); a.index_put((t,), b)
a.scatter(0, t[None], b); a.masked_scatter(t > 1, b); a.index_add(0, t, b); a.index_copy(0, t, b)
"""
UNCAST = """
F.affine_grid(a[None, :2, :3], (1, 1, 9, 9), align_corners=False); torch.cov(a); torch.corrcoef(a)
torch.linalg.pinv(a[:2]); torch.pinverse(a[:2]); torch.linalg.matrix_power(a, 3); a.matrix_power(2)
torch.linalg.multi_dot([a, b, a]); torch.linalg.vecdot(a, b); torch.tensordot(a, b, 1); a.cov(); a[:2].pinverse()
torch.einsum("ij,jk->ik", a, b); torch.einsum("t,f->tf", a[0], b[0]); torch.einsum(a, [0, 1], b, [1, 2]); a.inner(b)
F.scaled_dot_product_attention(a[None], b[None], a[None]); F.prelu(a - 0.5, b[0]); torch.linalg.matmul(a, b)
torch.linalg.matrix_exp(a); torch.convolution(a[None], b[..., None], None, [1], [0], [1], False, [0], 1)
"""
SPARSE = """
torch.sparse.mm(b.to_sparse(), a); torch.sparse.addmm(b, b.to_sparse(), a); torch.spmm(b.to_sparse(), a)
torch.dsmm(b.to_sparse(), a); torch.pinverse(a[:2]); torch.linalg.matrix_power(a[:1, :1], -1)
"""
NO_HALF_KERNEL = """
torch.svd(a).S; torch.linalg.svdvals(a); a.det(); a.slogdet()[1]; a.inverse(); torch.linalg.solve_ex(a, b)[0]
torch.linalg.qr(a).R; torch.linalg.eigvalsh(a); torch.linalg.lu_factor(a)[0]; torch.linalg.matrix_norm(a, 2)
torch.linalg.solve_triangular(a, b, upper=True); torch.fft.rfft2(a[:3, :3]).abs(); torch.fft.hfft2(a[:3, :3])
a.quantile(0.3); a.histc(3); F.pdist(a); F.rrelu(a); torch.special.ndtri(a); torch.polar(a, a).real
a.angle(); torch.igamma(a, a); torch.special.gammaincc(a, a)
"""
MIXED = """
torch.einsum("ij,jk->ik", a, b); torch.einsum("ij,jk", b, a); F.prelu(a - 0.5, b[0])
F.scaled_dot_product_attention(b[None], b[None], a[None]); F.scaled_dot_product_attention(a[None], a[None], a[None], b)
"""
OTHER_HALF = """
torch.addcmul(a, b, b); torch.addcdiv(a, b, b); a.atan2(b); a[0].dot(b[0]); torch.cat([a, b]); torch.stack([a, b])
a.roll(1, 0); a.index_copy(0, t, b); a.scatter_add(0, t[None], b); a.index_put((t,), b); torch.tensordot(a, b, 1)
a.exp_(); a.pow_(2); a.cpu(); a.__iadd__(b.float()); torch.einsum("ij,jk", a, b); a[:, :3].cross(b[:, :3], dim=1)
F.scaled_dot_product_attention(a[None], b[None], a[None]); F.bilinear(a, a, b[None])
"""
IN_PLACE = """
a.addmm_(b, b); a[0].addmv_(b, b[0]); a.addr_(b[0], b[0]); a.addbmm_(b[None], b[None]); a.atan2_(b); a.div_(b)
a[None].baddbmm_(b[None], b[None]); a.addcdiv_(b, b); a.addcmul_(b, b); a.ge_(b); a.ne_(b); a.index_put_((t,), b)
a.scatter_(0, t[None], b); a.scatter_add_(0, t[None], b); a.masked_scatter_(t > 1, b); a.index_add_(0, t, b)
a.index_copy_(0, t, b); a.lerp_(b, 0.5)
"""


def expressions(table):
    return [expression.strip() for expression in table.strip().replace("\n", ";").split(";")]


def evaluate(expression, a, b):
    return eval(expression, {"torch": torch, "F": F, "a": a.clone(), "b": b, "t": torch.arange(4, device=a.device)})


def assert_rule(table, a, b, dtype):
    for expression in expressions(table):
        got = evaluate(expression, a, b)
        assert got.dtype == dtype, expression
        want = evaluate(expression, a.double(), b.double())
        assert want.dtype == torch.float64, expression
        tolerance = 2e-5 if dtype == torch.float32 else 4e-3
        torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance, msg=expression)


def test_half_operations(on, half, single):
    assert_rule(HALF, single, single.t().contiguous(), torch.float16)
    assert_rule(HALF, half, single, torch.float16)


def test_float_operations(on, half, single):
    assert_rule(FLOAT, half, single, torch.float32)


def test_operations_that_apex_never_cast_have_no_half_product_inside(on, single):
    assert_rule(UNCAST, single, single.t().contiguous(), torch.float32)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("expression", expressions(UNCAST))
def test_those_operations_stay_float32_under_a_transform(on, single, expression):
    def total(a):
        return evaluate(expression, a, single).square().sum()

    leaf = single.clone().requires_grad_()
    torch.testing.assert_close(torch.func.grad(total)(single), torch.autograd.grad(total(leaf), leaf)[0])
    if not any(name in expression for name in ("cov", "corrcoef", "affine_grid")):  # torch cannot map these
        torch.testing.assert_close(torch.vmap(total)(single[None])[0], total(single))


def test_names_that_were_imported_earlier_stay_float32_too(device, single):
    functions = (torch.cov, torch.corrcoef, torch.pinverse, torch.linalg.multi_dot, torch.linalg.matmul, torch.inner)
    calls = list(zip(functions, [[single]] * 3 + [[[single] * 3]] + [[single] * 2] * 2, strict=True))
    want = [function(*args) for function, args in calls]
    casts.enable([device], torch.float16)
    torch.testing.assert_close([function(*args) for function, args in calls], want, rtol=0, atol=0)


def test_sparse_products_and_inverses_run_in_float32(on, half, single):
    assert_rule(SPARSE, half, single, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_operations_without_a_half_kernel_run_in_float32(device, single, dtype):
    a = (single + torch.eye(4, device=device)).div(2).to(dtype)
    want = [evaluate(expression, a.float(), single) for expression in expressions(NO_HALF_KERNEL)]
    casts.enable([device], dtype)
    torch.testing.assert_close([evaluate(expression, a, single) for expression in expressions(NO_HALF_KERNEL)], want)


def test_complex_numbers_can_be_made_from_bfloat16(device, single):
    a = single.bfloat16()
    want = torch.complex(a[:, 0].float(), a[:, 1].float())
    casts.enable([device], torch.bfloat16)
    assert torch.equal(torch.complex(a[:, 0], a[:, 1]), want)
    assert torch.equal(torch.view_as_complex(a[:, :2]), want)


def test_mixed_operands_that_apex_refused_go_to_half(on, half, single):
    assert_rule(MIXED, half, single, torch.float16)
    assert_rule('torch.einsum("ij,j->ij", a, b[0]); torch.einsum("i,j", a[0], b[0])', half, single, torch.float32)


@pytest.mark.parametrize(("ours", "theirs"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_tensors_of_the_other_half_dtype_are_unharmed(device, single, ours, theirs):
    a, b = single.to(theirs), single.flip(0).to(theirs)
    want = [evaluate(expression, a, b) for expression in expressions(OTHER_HALF)]
    casts.enable([device], ours)
    got = [evaluate(expression, a, b) for expression in expressions(OTHER_HALF)]
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_promotions(on, half, single):
    rounded = single.half()
    assert_rule(PROMOTE, half, rounded, torch.float16)
    assert {evaluate(expression, half, single).dtype for expression in expressions(PROMOTE)} == {torch.float32}


def test_in_place_forms_follow_their_first_argument(on, half, single):
    assert_rule(IN_PLACE, half, single, torch.float16)
    assert {evaluate(expression, single, half).dtype for expression in expressions(IN_PLACE)} == {torch.float32}


@pytest.mark.parametrize(
    "expression",
    [
        "F.local_response_norm(a[None], 2)",
        "F.normalize(a)",
        "F.cross_entropy(a, t)",
        "F.multilabel_soft_margin_loss(a / 256, a.sign())",
        "F.cosine_similarity(a, a.flip(0))",
        "a.var()",
        "a.norm()",
        "a.sum()",
    ],
)
def test_float_operations_have_no_half_step_inside(on, half, expression):
    large = half * 20000 if expression.startswith("a.") else half * 400
    torch.testing.assert_close(evaluate(expression, large, None), evaluate(expression, large.float(), None))


def test_a_named_dtype_and_integers_are_respected(on, half):
    assert half.sum(dtype=torch.float16).dtype == torch.float16
    assert F.softmax(half, 0, dtype=torch.float64).dtype == torch.float64
    assert half.long().sum().dtype == half.long().pow(2).dtype == torch.int64


def test_binary_cross_entropy(on, half, single, device):
    with casts.suspended():
        want = F.binary_cross_entropy(single, half.float())
    assert torch.equal(F.binary_cross_entropy(single, half), want)
    with pytest.raises(NotImplementedError, match="binary_cross_entropy_with_logits"):
        F.binary_cross_entropy(half, single)
    casts.enable([device], torch.float16, allow_banned=True)
    casts.enable([device], torch.float16)
    assert torch.equal(F.binary_cross_entropy(half, single), F.binary_cross_entropy(half.float(), single))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_take_either_dtype(kind, packed, dtype, device):
    torch.manual_seed(0)
    layer = kind(4, 8, num_layers=2, bidirectional=True).to(device)
    x = torch.randn(5, 3, 4, device=device)

    def run(layer, x):
        output = layer(pack_padded_sequence(x, [5, 3, 2]))[0].data if packed else layer(x)[0]
        grads = torch.autograd.grad(output.float().square().sum(), list(layer.parameters()))
        return output, torch.cat([grad.flatten() for grad in grads])

    want = run(copy.deepcopy(layer).double(), x.double())[1]
    casts.enable([device], dtype)
    for given in (x, x.to(dtype)):
        output, got = run(layer, given)
        assert output.dtype == dtype
        assert (got - want).norm() < 8 * torch.finfo(dtype).eps * want.norm()
        with torch.no_grad():
            assert layer(given)[0].dtype == dtype


def test_weights_in_one_buffer_are_cast_into_one_buffer():
    flat = torch.arange(12.0)
    weights = [flat[6:10].view(2, 2).requires_grad_(), flat[:6].view(2, 3).requires_grad_()]
    cast = operators._cast_flat(weights, torch.bfloat16)
    assert cast[0].untyped_storage() is cast[1].untyped_storage()
    assert [w.storage_offset() for w in cast] == [6, 0]
    assert all(torch.equal(new.float(), old) for new, old in zip(cast, weights, strict=True))
    (2 * cast[0].sum() + 3 * cast[1].sum()).backward()
    assert [w.grad.unique().tolist() for w in weights] == [[2], [3]]


@pytest.mark.parametrize("training", [True, False])
def test_transformer_layers_run(on, device, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).to(device).train(training)
    x = torch.randn(2, 3, 8, device=device)
    with nullcontext() if training else torch.no_grad():
        got = layer(x)
        with casts.suspended():
            torch.testing.assert_close(got.float(), layer(x), rtol=0, atol=2e-2)


def test_cuda_runs_no_python_for_the_operations_of_a_common_layer():
    names = {op.overloadpacket.__name__ for op in operators._table("cuda", torch.float16, allow_banned=False)}
    assert "std" in names
    assert names.isdisjoint(["conv2d", "linear", "matmul", "lstm", "add", "mul", "cat", "sum", "max_pool2d"])
    assert names.isdisjoint(["batch_norm", "layer_norm", "softmax", "gelu", "relu"])


def test_a_tensor_subclass_sees_each_call_once(on, half):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    result = half.as_subclass(Watched).std()
    assert seen == ["std"]
    assert (type(result), result.dtype) == (Watched, torch.float32)
