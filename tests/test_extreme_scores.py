"""Every attention kernel on scores that are huge, very low or −∞: its sm_90a code emulated, or on a GPU.

Each query row is a case of its own, and so is each head, so that one launch tries many.
"""

import contextlib
import math
import shutil

import pytest
import torch
from attention_cases import BF16, FP16, widened

from runner.references import fmha, fp4_attention, vsa

pytest.importorskip("cutlass.cute")
pytest.importorskip("triton")
from emulator.for_cute import cute_launches
from emulator.launchers import triton_launches

from runner.kernels.fmha import triton_forward as dense_triton
from runner.kernels.fmha.cute import forward as dense_cute
from runner.kernels.fp4_attention import triton_forward as fp4
from runner.kernels.sparse_attention import triton_forward as sparse_triton
from runner.kernels.sparse_attention.cute import forward as sparse_cute
from runner.kernels.vsa import layer

pytestmark = pytest.mark.slow
KEYS = 384


@pytest.fixture
def launches(device):
    torch.manual_seed(0)
    if device.type == "cpu" and not shutil.which("gcc"):
        pytest.skip("needs gcc")

    @contextlib.contextmanager
    def emulated(module=dense_cute):
        with triton_launches(), cute_launches(module):
            yield

    return emulated if device.type == "cpu" else lambda *_: contextlib.nullcontext()


def extreme_inputs(rows, head_dim, dtype, device):
    """A row uses one of five channels, at one of many sizes and either sign. Along the keys the channels are: all
    equal; huge at the start; huge at the end; two neighbouring huge values; and usual."""
    huge = 50000 if dtype == FP16 else 133120
    sizes = [1, 2**-10, 3, 300, 50000] + ([133120, 7e12, 1e30, 3e38] if dtype == BF16 else [])
    q, k, v = torch.zeros(rows, head_dim), torch.zeros(KEYS, head_dim), torch.randn(KEYS, head_dim) + 1
    k[:, 0], k[:256, 1], k[-256:, 2], k[:, 3], k[::7, 3] = huge, huge, huge, huge, huge * 1.01
    k[:, 4] = torch.randint(-2, 3, (KEYS,))
    for row in range(rows):
        q[row, row % 5] = sizes[row // 10 % len(sizes)] * (-1) ** row
    q[:, 3:5].clamp_(-1e30, 1e30)  # unequal scores that overflow would tie
    q[:, 0].clamp_(min=-1e30)  # and a row whose scores all overflow to −∞ has no keys
    return {name: x[None, None].to(device, dtype) for name, x in {"q": q, "k": k, "v": v}.items()}


def assert_right(result, values, **options):
    true = fmha.reference(**widened(values), **options)
    torch.testing.assert_close(result[0].double(), true["out"], atol=0.01 * true["out"].abs().max().item(), rtol=0)
    for ours, exact in zip(result[1:], [*true.values()][1:], strict=True):
        fits = (exact.abs() < 1e37) | exact.isinf()
        torch.testing.assert_close(ours.double()[fits], exact[fits], atol=1e-3, rtol=1e-4)
        assert not ours.isnan().any()


@pytest.mark.parametrize(
    ("module", "head_dim", "dtype", "options", "knobs"),
    [
        (dense_cute, 128, BF16, {}, {"splits": 1}),
        (dense_cute, 128, BF16, {"causal": True}, {"splits": 3}),
        (dense_cute, 128, BF16, {"normalize": False}, {"splits": 1}),
        (dense_cute, 64, FP16, {}, {"splits": 1}),
        (dense_triton, 128, BF16, {"causal": True}, {}),
        (dense_triton, 64, FP16, {"normalize": False}, {}),
    ],
)
def test_dense(device, launches, module, head_dim, dtype, options, knobs):
    values = extreme_inputs(90, head_dim, dtype, device)
    with launches():
        result = module.attention(**values, **options, **knobs)
    assert_right(result, values, **options)


@pytest.mark.parametrize("module", [dense_cute, dense_triton])
def test_dense_rows_with_no_keys_beside_huge_ones(device, launches, module):
    q, k, v = fmha.inputs(1, 1, 1, 100, 70, 128, BF16, device).values()
    values = {"q": q.fill_(133120), "k": k.fill_(-133120), "v": v}
    with launches():
        result = module.attention(**values, causal=True)
    assert_right(result, values, causal=True)


@pytest.mark.parametrize("module", [sparse_cute, sparse_triton])
def test_sparse(device, launches, module):
    values = extreme_inputs(KEYS, 128, BF16, device)
    mask = torch.zeros(1, 1, 6, 6, dtype=torch.bool, device=device)
    mask[:, :, :2] = True
    with launches(sparse_cute):
        out, lse = module.sparse_attention(**values, mask=mask, sizes=torch.full((6,), 64, device=device).int())
    assert_right((out[:, :, :128], lse[:, :, :128]), values | {"q": values["q"][:, :, :128]})
    assert not out[:, :, 128:].any() and bool((lse[:, :, 128:] == -math.inf).all())


@pytest.mark.parametrize("size", [50000, 133120, 1e30])
@pytest.mark.parametrize("language", ["cute", "triton"])
def test_the_layer_gives_the_mean_of_v_for_equal_scores(device, launches, language, size):
    values = vsa.inputs(1, [], 4, 4, 8, 64, 1, 128, BF16, device, sparsity=0)
    values["q"].fill_(size), values["k"].fill_(size)
    with launches(sparse_cute):
        out = layer.vsa(**values, language=language)
    mean = values["v"].float().mean(1, keepdim=True)
    torch.testing.assert_close(out.float(), mean * (1 + values["gate"].float()), atol=0.003, rtol=0)


@pytest.mark.parametrize("pattern", ["dense", "sparse"])
def test_fp4(device, launches, pattern):
    """Head 0 has equal huge scores and head 1 equal low ones. Head 2 has low ones beside usual ones."""
    q, k, v = fmha.inputs(1, 3, 3, 256, 256, 128, BF16, device).values()
    q[0, :2], k[0, 0], k[0, 1] = 50000, 50000, -133120
    q[0, 2], k[0, 2], k[0, 2, :144] = 2688, 0, -2688 * torch.rand(144, 1, device=device)
    values = {"q": q, "k": k, "v": v + 1}
    if pattern == "sparse":
        values["mask"] = torch.ones(1, 3, 4, 4, dtype=torch.bool, device=device)
        values["sizes"] = torch.tensor([64, 64, 9, 64], dtype=torch.int32, device=device)
    with launches():
        out = fp4.fp4_attention(**values, two_level=pattern == "sparse")
    true = fp4_attention.attention(**widened(values, torch.float32), two_level=pattern == "sparse")
    torch.testing.assert_close(out.float(), true, atol=0.01, rtol=0)
    assert abs(out.float().mean() - 1) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(50000, FP16), (50000, BF16), (133120, BF16), (1e15, BF16), (1e30, BF16)])
@pytest.mark.parametrize(("q_len", "head_dim"), [(1, 128), (300, 64), (300, 128), (300, 256), (300, 512)])
@pytest.mark.parametrize("module", [dense_cute, dense_triton])
def test_equal_scores_give_the_mean_of_v(hopper, module, q_len, head_dim, size, dtype):
    q, k, v = fmha.inputs(2, 4, 1, q_len, 1000, head_dim, dtype, hopper).values()
    out, lse = module.attention(q.fill_(size), k.fill_(size), v)
    torch.testing.assert_close(out.float(), v.float().mean(2, keepdim=True).expand(out.shape), atol=1e-3, rtol=0)
    assert lse.isfinite().all()
