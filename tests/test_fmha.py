import math

import pytest
import torch
from fmha_cases import BF16, CASES, CAUSAL, FP32, Recipe, check
from harness import QUICK, run
from hopper import SHARED_MEMORY, compiling_for_hopper, interpret, needs_triton

from runner.kernels.fmha import sdpa
from runner.references import fmha

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel():
    return pytest.importorskip("runner.kernels.fmha.triton_forward")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 7), (7, 5)])
def test_the_reference_against_the_definition(causal, q_len, kv_len, monkeypatch):
    monkeypatch.setattr(fmha, "SCORES_PER_PIECE", 100)
    q, k, v = fmha.inputs(2, 4, 2, q_len, kv_len, 8, torch.float64, "cpu").values()
    whole, raw = fmha.reference(q, k, v, causal), fmha.reference(q, k, v, causal, normalize=False)
    pairs = 0
    for index in torch.ones(2, 4, q_len).nonzero().tolist():
        b, h, t = index
        keys = max(t + kv_len - q_len + 1, 0) if causal else kv_len
        pairs += keys
        scores = k[b, h // 2, :keys] @ q[b, h, t] / math.sqrt(8)
        top = scores.max() if keys else torch.tensor(-math.inf, dtype=q.dtype)
        torch.testing.assert_close(whole["out"][b, h, t], scores.softmax(0) @ v[b, h // 2, :keys])
        torch.testing.assert_close(whole["lse"][b, h, t], scores.logsumexp(0))
        torch.testing.assert_close(raw["out"][b, h, t], (scores - top).exp() @ v[b, h // 2, :keys])
        torch.testing.assert_close(raw["row_max"][b, h, t], top)
        torch.testing.assert_close(raw["row_sum"][b, h, t], (scores - top).exp().sum())
    assert fmha.cost(2, 4, 2, q_len, kv_len, 8, BF16, causal=causal)["flops"] == 4 * pairs * 8


@pytest.mark.parametrize("options", [{}, CAUSAL])
@pytest.mark.parametrize("q_len", [1, 50, 90])
def test_sdpa(device, options, q_len):
    for function in (sdpa.flash, sdpa.cudnn, sdpa.efficient) if device.type == "cuda" else (sdpa.flash,):
        check(function, ((2, 4, 2, q_len, 90, 64), BF16, options, Recipe()), device)


@needs_triton
def test_triton_interpreted():
    assert f"{len(CASES)} cases right" in interpret("fmha_cases.py")


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, BF16), (128, BF16), (256, BF16), (512, BF16), (128, FP32)])
def test_triton_compiles_for_hopper(kernel, head_dim, dtype):
    with compiling_for_hopper() as compiled:
        kernel.attention(**fmha.inputs(1, 4, 2, 256, 256, head_dim, dtype, "cpu"), causal=True)
    (only,) = compiled
    assert only.metadata.shared <= SHARED_MEMORY
    assert ("wgmma" in only.asm["ptx"] and "cp.async.bulk.tensor" in only.asm["ptx"]) == (dtype == BF16)


@pytest.mark.parametrize("kv_len, causal, warps", [(4096, False, 8), (4096, True, 4), (4095, False, 4)])
def test_triton_takes_its_large_tile_only_for_long_unmasked_rows(kernel, kv_len, causal, warps):
    q, k = (torch.empty(2, heads, length, 128, dtype=torch.bfloat16) for heads, length in ((16, 4096), (1, kv_len)))
    with compiling_for_hopper() as compiled:
        kernel.attention(q, k, k, causal)
    assert compiled[0].metadata.num_warps == warps
    assert compiled[0].metadata.shared <= SHARED_MEMORY


def test_triton_refuses_clearly(kernel):
    q, k, v = fmha.inputs(1, 4, 2, 8, 8, 64, BF16, "cpu").values()
    with pytest.raises(ValueError, match="Hkv dividing H"):
        kernel.attention(q[:, :3], k, v)
    with pytest.raises(ValueError, match="one dtype"):
        kernel.attention(q, k.half(), v)
    with pytest.raises(NotImplementedError, match="up to 512"):
        kernel.attention(**fmha.inputs(1, 1, 1, 8, 8, 640, BF16, "cpu"))
    with pytest.raises(NotImplementedError, match="CUDA"):
        kernel.attention(q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[0])))
def test_triton_on_a_gpu(kernel, gpu, case):
    (batch, heads, _, q_len, _, head_dim), dtype, *_ = case
    record = check(kernel.attention, case, gpu)
    assert record["peak_mib"] * 2**20 <= batch * heads * q_len * (head_dim * dtype.itemsize + 8)


@pytest.mark.gpu
def test_triton_with_shared_narrow_and_absent_keys(kernel, gpu):
    q, k, v = fmha.inputs(2, 4, 1, 100, 150, 128, BF16, gpu).values()
    for keys, values in ((k.expand(-1, 4, -1, -1), v.expand(-1, 4, -1, -1)), (k, v[..., :64]), (k, k)):
        expected = fmha.reference(q.double(), keys.double(), values.double())["out"]
        torch.testing.assert_close(kernel.attention(q, keys, values)[0].double(), expected, atol=0.02, rtol=0.01)
    out, lse = kernel.attention(q, k[:, :, :0], v[:, :, :0])
    assert not out.any() and bool((lse == -math.inf).all())


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["tma", "pointers"])
def test_triton_past_two_to_the_31(kernel, gpu, step):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    q = torch.randn(2**16 + 3, 2, 128, 128, dtype=BF16, device=gpu)
    k = torch.randn(2**16 + 3, 1, 8, 128 * step, dtype=BF16, device=gpu)[..., ::step]
    out, _ = kernel.attention(q, k, k)
    expected = fmha.reference(q[-2:].double(), k[-2:].double(), k[-2:].double())["out"]
    torch.testing.assert_close(out[-2:].double(), expected, atol=0.03, rtol=0.01)
    del q, out
    torch.cuda.empty_cache()


def test_a_backend_that_takes_no_offsets_is_unsupported(tmp_path):
    typed = "kernel=fmha", "shape=tiny", "backend=eager,sdpa_cpu", "kernel.lengths=packed", "device=cpu", "timer=none"
    records = run(tmp_path, *typed, "-m").by_backend
    assert records["eager"]["status"] == "pass" and records["sdpa_cpu"]["status"] == "unsupported"
    assert "cu_seqlens_q" in records["sdpa_cpu"]["reason"]


def test_the_command_on_whatever_this_machine_has(tmp_path):
    done = run(tmp_path, "kernel=fmha", "shape=tiny", "backend=glob(*,exclude=flashinfer)", "-m", *QUICK)
    assert done.code == 0
    passed = {name for name, record in done.by_backend.items() if record["status"] == "pass"}
    assert passed >= (
        {"eager", "triton", "cudnn", "flash", "efficient"} if torch.cuda.is_available() else {"eager", "sdpa_cpu"}
    )
