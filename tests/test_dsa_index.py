import importlib.util
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from dsa_cases import BF16, CASES, FP8, FP16, TRITON_ONLY, check
from harness import QUICK, ROOT, run, trial
from hopper import SHARED_MEMORY, compiling_for_hopper, interpret, needs_triton

from runner.kernels.dsa_index.scores import index_scores
from runner.kernels.dsa_index.torch_schedules import head_by_head
from runner.references import dsa_index

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LANGUAGES = [("cuda", case) for case in CASES] + [("triton", case) for case in CASES + TRITON_ONLY]


def name(value):
    return value if isinstance(value, str) else "-".join(map(str, value[0]))


def test_the_reference_against_the_definition(monkeypatch):
    monkeypatch.setattr(dsa_index, "SCORES_PER_PIECE", 100)
    values = dsa_index.inputs(2, 5, 9, 3, 4, torch.float64, CPU, "packed")
    q, weights, k, start, end = values.values()
    assert (start.tolist(), end.tolist()) == ([2, 5, 5, 5, 8], [5, 6, 7, 8, 9])
    out = dsa_index.reference(**values)
    for b, s, t in torch.ones(2, 5, 9).nonzero().tolist():
        expected = sum(float(weights[s, b, h]) * max(float(q[s, b, h] @ k[t, b]), 0) for h in range(3))
        assert float(out[b, s, t]) == pytest.approx(expected if start[s] <= t < end[s] else -math.inf)
    assert dsa_index.cost(2, 5, 9, 3, 4, BF16, "packed")["flops"] == 2 * 3 * 4 * int(out.isfinite().sum())


def test_the_cost_at_prod():
    cost = dsa_index.cost(4, 4096, 4096, 8, 128, BF16)
    assert (cost["intermediate_mib"], cost["output_mib"], round(cost["bytes"] / 2**20)) == (2048, 256, 292)
    assert cost["flops"] == pytest.approx(137.4e9, rel=1e-3)


def test_fp8_scales_are_powers_of_two_and_keep_the_scores():
    q, weights, k = dsa_index.inputs(1, 30, 40, 64, 128, torch.float32, CPU).values()
    quantised = dsa_index.quantize(q, weights, k)
    assert (quantised["k_scale"].frexp().mantissa == 0.5).all() and quantised["k"].float().abs().amax(-1).min() >= 224
    exact = dsa_index.reference(q, weights, k) / math.sqrt(64 * 128)
    assert (dsa_index.reference(**quantised) - exact).norm() < 0.06 * exact.norm()


def test_folding_the_weights_into_q_passes_only_with_positive_weights():
    def folded(q, weights, k):
        return dsa_index.materialised(q.float() * weights[..., None], torch.ones_like(weights), k)

    for signed, status in ((True, "wrong"), (False, "pass")):
        make = partial(dsa_index.inputs, 2, 30, 40, 4, 32, BF16, CPU, signed=signed)
        assert trial(folded, make, dsa_index.reference, CPU)["status"] == status


@pytest.mark.parametrize("case", [CASES[2], CASES[3], CASES[-1]], ids=name)
def test_head_by_head(case):
    check(head_by_head, case, CPU)


@needs_triton
def test_triton_interpreted():
    assert "all right" in interpret("dsa_cases.py")


@needs_triton
def test_triton_compiles_for_hopper():
    values = dsa_index.inputs(2, 64, 128, 8, 128, BF16, CPU, "causal")
    with compiling_for_hopper() as compiled:
        index_scores(**values | {"q": values["q"].requires_grad_()}, language="triton").backward(torch.ones(2, 64, 128))
    assert [kernel.metadata.shared <= SHARED_MEMORY and "wgmma" in kernel.asm["ptx"] for kernel in compiled] == [
        True
    ] * 3


@pytest.mark.parametrize(("dtype", "h", "ranges"), [(BF16, 8, False), (FP16, 32, True), (FP8, 64, False)])
def test_cuda_compiles_for_hopper_with_its_multiplies_overlapped(dtype, h, ranges):
    nvrtc = pytest.importorskip("runner.kernels.common.nvrtc")
    from runner.kernels.dsa_index.cuda_forward import SOURCE, macros_for

    cubin, report = nvrtc.compile_for_hopper(SOURCE, macros_for(dtype, h, 128, ranges))
    assert cubin.startswith(b"\x7fELF") and "serialized" not in report and "ignored" not in report


@pytest.mark.parametrize(("h", "dtype"), [(64, FP8), (100, BF16)])
def test_cuda_forward_emulated_where_lanes_share_a_query(h, dtype):
    module = pytest.importorskip("runner.kernels.dsa_index.cuda_forward")
    from emulator.launchers import nvrtc_launches

    torch.manual_seed(0)
    values = dsa_index.inputs(1, 9, 77, h, 32, dtype, CPU)
    given, found = (*map(values.get, ("q", "weights", "k", "k_scale")), None, None), torch.full((1, 9, 77), math.nan)
    with nvrtc_launches(module):
        module.plan(*given)(*given, found)
    exact = dsa_index.reference(**{name: x.double() for name, x in values.items()})
    assert (found - exact).norm() < 1e-5 * exact.norm()


def test_cuda_backward_emulated():
    module = pytest.importorskip("runner.kernels.dsa_index.cuda_backward")
    from emulator.launchers import nvrtc_launches

    torch.manual_seed(0)
    q, weights, k, start, end = dsa_index.inputs(1, 19, 141, 7, 24, BF16, CPU, "packed", mode="bwd").values()
    upstream, wide = torch.randn(1, 19, 141), [x.double().requires_grad_() for x in (q, weights, k)]
    exact = torch.autograd.grad(dsa_index.reference(*wide, None, start, end), wide, upstream.double())
    given, found = (upstream, q, weights, k, start[None], end[None]), [x * math.nan for x in (q, weights, k)]
    with nvrtc_launches(module):
        module.plan(*given)(*given, *found)
    assert all((a - b).norm() < 2**-7 * b.norm() for a, b in zip(found, exact, strict=True))


def test_nvrtc_works_after_tilelang_is_loaded():
    if not all(map(importlib.util.find_spec, ("tilelang", "cuda"))):
        pytest.skip("needs TileLang and cuda-bindings")
    program = """
import tilelang, torch
from runner.kernels.common.nvrtc import compile_for_hopper
from runner.kernels.dsa_index.cuda_forward import SOURCE, macros_for

print(compile_for_hopper(SOURCE, macros_for(torch.bfloat16, 8, 128, False))[0][:4])
"""
    assert "ELF" in subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)


def test_a_cubin_is_compiled_once(tmp_path, monkeypatch):
    nvrtc = pytest.importorskip("runner.kernels.common.nvrtc")
    from runner.kernels.dsa_index.cuda_forward import SOURCE, macros_for

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cubin = nvrtc._cached_cubin(SOURCE, macros := macros_for(torch.bfloat16, 8, 128, False))
    monkeypatch.delattr(nvrtc, "compile_for_hopper")
    assert cubin.startswith(b"\x7fELF") and nvrtc._cached_cubin(SOURCE, macros) == cubin


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: {"k": x["k"][..., :8]}, "expected q"),
        (lambda x: {"weights": x["weights"].float()}, "one dtype"),
        (lambda x: {"k_scale": torch.ones(9, 2)}, "k_scale"),
        (lambda x: {"end": None}, "come together"),
        (lambda x: {"end": x["end"].long()}, "int32"),
        (lambda x: {"language": "rust"}, "language"),
    ],
)
def test_bad_arguments(change, words):
    values = dsa_index.inputs(2, 5, 9, 3, 16, BF16, CPU, "causal")
    with pytest.raises(ValueError, match=words):
        index_scores(**values | change(values))


def test_the_experiments_show_their_figures(tmp_path):
    done = run(tmp_path, "experiment=dsa_memory", "shape=small", "device=cpu", "out=memory", "-m", *QUICK)
    peaks = {name: record["peak_mib"] for name, record in done.by_backend.items()}
    assert done.code == 0 and done.by_backend["loop"]["saved_mib"] == peaks["eager"] - peaks["loop"] > 2
    assert "intermediate_mib 2.00, output_mib 0.500; saved_mib" in done.out
    done = run(tmp_path, "experiment=dsa_gradcheck", "device=cpu", "-m", *QUICK)
    assert done.code == 0 and done.out.count("gradcheck pass") == 4 and "dweights" in done.out


@pytest.mark.gpu
@pytest.mark.parametrize(("language", "case"), LANGUAGES, ids=name)
def test_forward_on_a_gpu(hopper, language, case):
    b, sq, sk, *_ = case[0]
    assert check(partial(index_scores, language=language), case, hopper)["peak_mib"] * 2**20 == 4 * b * sq * sk


@pytest.mark.gpu
@pytest.mark.parametrize("ranges", ["none", "packed", "random"])
def test_cuda_when_a_block_runs_over_several_sets_of_queries(hopper, ranges):
    check(index_scores, ((3, 2011, 777, 16, 128), BF16, ranges, None), hopper)


@pytest.mark.gpu
@pytest.mark.parametrize(("sq", "dtype", "ranges"), [(1, BF16, "none"), (4, BF16, "random"), (3, FP8, "causal")])
def test_cuda_when_decoding(hopper, sq, dtype, ranges):
    check(index_scores, ((301, sq, 2777, 64, 128), dtype, ranges, None), hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES[:4], *CASES[6:8], *TRITON_ONLY], ids=name)
def test_backward_on_a_gpu(hopper, case):
    is_small = case == TRITON_ONLY[0]

    def scores(q, *rest, **ranges):
        assert is_small or q.dtype != torch.float64, "wide float64 tiles take long to compile"
        return index_scores(q, *rest, **ranges, language="triton")

    assert (check(scores, case, hopper, backward=True)["gradcheck"] == "pass") == is_small


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [*CASES[:8], ((3, 1011, 1777, 8, 128), BF16, "none", None), ((2, 700, 1500, 16, 72), FP16, "random", None)],
    ids=name,
)
def test_cuda_backward_on_a_gpu(hopper, case):
    check(index_scores, case, hopper, backward=True)


@pytest.mark.gpu
def test_under_torch_compile(hopper):
    compiled = torch.compile(lambda q, weights, k: index_scores(q, weights, k) * 1, fullgraph=True)
    check(compiled, CASES[0], hopper, backward=True)


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cuda", "triton"])
def test_past_two_to_the_31(hopper, language):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    q, weights, k = dsa_index.inputs(3, 30001, 30003, 2, 16, BF16, hopper).values()
    out = index_scores(q.requires_grad_(), weights, k, language=language)
    last = q[-40:].detach().double().requires_grad_()
    expected = dsa_index.reference(last, weights[-40:].double(), k.double())
    torch.testing.assert_close(out[:, -40:].double(), expected, atol=1e-6, rtol=1e-5)
    (dq,), (exact,) = torch.autograd.grad(out, q, out.detach()), torch.autograd.grad(expected, last, expected.detach())
    assert (dq[-40:] - exact).norm() < 0.01 * exact.norm()
    del out
    torch.cuda.empty_cache()
