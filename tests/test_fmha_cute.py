"""Our attention in CuTe DSL: its host code and its sm_90a code emulated, or on a GPU."""

import contextlib
import math
import shutil

import pytest
import torch
from attention_cases import BF16, CPU, FP16, failures, widened
from fmha_cases import CASES, CAUSAL, RAW, check
from harness import FIXTURES, ROOT, run
from hopper import assemble
from test_planning import plan

from runner.checking.results import name_outputs
from runner.references import fmha

pytest.importorskip("cutlass.cute")
from emulator.for_cute import STREAM, compiled, cute_launches
from emulator.launchers import as_hopper

from runner.kernels.common import cute_tools
from runner.kernels.fmha.cute import forward, kernel
from runner.kernels.fmha.cute.forward import attention
from runner.kernels.fmha.cute.tiling import choose

pytestmark = pytest.mark.slow
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
# (batch, heads, kv_heads, q_len, kv_len, head_dim), dtype, options, knobs
AWKWARD = [
    ((3, 4, 2, 77, 203, 128), BF16, {}, {}),  # blocks go round their loop
    ((1, 6, 3, 150, 420, 128), BF16, CAUSAL, {}),
    ((1, 2, 1, 200, 70, 128), BF16, CAUSAL | RAW, {}),  # the first rows have no keys
    ((1, 2, 1, 100, 300, 128), BF16, CAUSAL, {"splits": 3}),  # and these have none in the last split
    ((1, 3, 1, 100, 300, 64), FP16, CAUSAL, {}),
    ((1, 2, 2, 70, 290, 64), FP16, RAW, {"p_path": "shared", "per_head": True}),
    ((1, 1, 1, 100, 250, 256), BF16, CAUSAL, {}),
    ((1, 1, 1, 100, 150, 256), BF16, {}, {"p_path": "shared", "pv_width": 128}),
    ((1, 2, 1, 50, 110, 512), BF16, CAUSAL, {}),
    ((1, 1, 1, 70, 70, 512), FP16, RAW, {"pv_width": 256}),
    ((1, 1, 1, 9, 130, 328), FP16, {}, {"p_path": "shared"}),
    ((2, 7, 1, 1, 700, 128), BF16, CAUSAL | RAW, {}),
    ((1, 128, 1, 1, 130, 40), BF16, {}, {"block_n": 48, "stages": 1, "warpgroups": 2}),
    ((1, 1, 1, 1, 1, 8), FP16, {}, {}),
    ((1, 1, 1, 530, 400, 128), BF16, {}, {"splits": 1}),  # the last round is thin
    ((3, 1, 1, 130, 150, 512), BF16, {}, {"splits": 1}),  # clusters go round their loop
    ((1, 1, 1, 1, 560, 40), BF16, {}, {"block_n": 16, "splits": 18}),  # more than the merge loads at once
]


@pytest.fixture
def launches(device):
    torch.manual_seed(0)
    if device.type == "cpu" and not shutil.which("gcc"):
        pytest.skip("needs gcc")
    return contextlib.nullcontext if device.type == "cuda" else lambda: cute_launches(forward)


def faults(result, values, **options):
    return failures(result, fmha.reference(**values, **options), fmha.reference(**widened(values), **options))


@pytest.mark.parametrize(("sizes", "dtype", "options", "knobs"), AWKWARD, ids=str)
def test_awkward_problems(device, launches, sizes, dtype, options, knobs):
    values = fmha.inputs(*sizes, dtype, device)
    with launches():
        result = attention(**values, **options, **knobs)
    assert not faults(result, values, **options)


def test_strides_large_scores_and_narrow_values(device, launches):
    q, k, v = (8 * x.transpose(1, 2) for x in torch.randn(3, 2, 90, 2, 128, dtype=BF16, device=device))
    for values in ({"q": q, "k": k, "v": v[..., 8:72]}, {"q": q.mT.contiguous().mT, "k": k[:, :1], "v": k[:, :1]}):
        with launches():
            result = attention(**values)
        assert not faults(result, values)


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, BF16), (64, FP16), (512, BF16)], ids=str)
def test_scores_that_leave_the_first_tiles_far_behind(device, launches, head_dim, dtype):
    """Keys are visited last to first. By row, the scores climb a little, past fp16's range, or past fp32's."""
    values = fmha.inputs(1, 1, 1, 100, 500, head_dim, dtype, device)
    values["q"][..., 0] = 2.0 ** (torch.arange(100) // 16 - 2) * (1 - torch.arange(100) % 2 * 2)
    values["k"][..., 0] = (3 - torch.arange(500) // 100) * math.sqrt(head_dim) * 8
    with launches():
        result = attention(**values, splits=1)
    true = fmha.reference(**widened(values))
    torch.testing.assert_close([x.double() for x in result], [*name_outputs(true).values()], atol=0.01, rtol=1e-4)


def test_no_keys_and_no_rows(device, launches):
    q, k, v = fmha.inputs(1, 2, 1, 5, 0, 64, BF16, device).values()
    with launches():
        out, row_max, row_sum = attention(q, k, v, normalize=False)
        assert attention(q[:, :, :0], q, q)[0].shape == (1, 2, 0, 64)
    assert not out.any() and not row_sum.any() and bool((row_max == -math.inf).all())


@needs_gcc
def test_one_compilation_serves_every_length_on_the_current_stream():
    with cute_launches(forward) as launches:
        for q_len, kv_len, causal in ((40, 1, False), (50, 130, True), (33, 600, False)):
            attention(**fmha.inputs(1, 2, 1, q_len, kv_len, 128, BF16, CPU), causal=causal)
    assert launches.loads == 1 and [launch.stream for launch in launches.seen] == [STREAM] * 4  # one merges


@pytest.fixture
def dry(monkeypatch):
    """The arguments of each launch, for tensors that hold nothing."""
    calls = []
    monkeypatch.setattr(forward, "_compiled", lambda tiling, _: lambda *arguments: calls.append((tiling, *arguments)))
    monkeypatch.setattr("torch.cuda.current_stream", lambda _: type("Stream", (), {"cuda_stream": 0}))
    with as_hopper(132):
        yield calls


@pytest.mark.parametrize(
    ("shape", "blocks", "splits"),
    [("hd128", 128, 1), ("hd512_4k", 132, 1), ("decode", 128, 16), ("decode_b32", 128, 1)],
)
def test_keys_are_split_only_to_fill_the_gpu(dry, shape, blocks, splits):
    (case,) = plan("kernel=fmha", f"shape={shape}", "backend=cute")
    attention(**fmha.inputs(**case.head["dims"], dtype=BF16, device="meta"))
    ((*_, sizes, launched, _),) = dry
    assert (launched, sizes.splits) == (blocks, splits)


def test_a_last_round_that_would_leave_sms_idle_is_spread_over_them(dry):
    attention(**fmha.inputs(2, 16, 1, 4096, 4096, 64, BF16, "meta"))
    ((*_, sizes, _, _),) = dry
    assert (sizes.full, sizes.items) == (5 * 132, 5 * 132 + 24 * 3)


def test_a_launch_for_each_head(dry):
    attention(**fmha.inputs(2, 8, 1, 128, 128, 64, BF16, "meta"), per_head=True)
    assert len(dry) == 16


@pytest.mark.parametrize(
    ("head_dim", "knobs", "words"),
    [
        (67, {}, "multiples of 8"),
        (64, {"p_path": "tmem"}, "registers or shared"),
        (64, {"block_n": 100}, "16 to 256, in steps of 16"),
        (64, {"splits": 0}, "splits"),
        (256, {"block_n": 256}, "more shared memory or registers"),
        (512, {"warpgroups": 3}, "more shared memory or registers"),
    ],
)
def test_refusals(dry, head_dim, knobs, words):
    with pytest.raises(NotImplementedError, match=words):
        attention(**fmha.inputs(1, 1, 1, 100, 100, head_dim, BF16, "meta"), **knobs)
    assert not dry


@pytest.mark.parametrize(
    ("dtype", "kv_len", "window", "keys"),
    [(FP16, 8192, None, 160), (FP16, 8191, None, 128), (FP16, 8192, 1024, 128), (BF16, 8192, None, 128)],
)
def test_long_rows_in_fp16_get_wider_tiles(dry, dtype, kv_len, window, keys):
    attention(**fmha.inputs(1, 4, 1, 1024, kv_len, 128, dtype, "meta"), window=window)
    assert dry[0][0].block_n == keys


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize("p_path", ["registers", "shared"])
def test_it_compiles_for_hopper_with_no_spill(head_dim, p_path):
    pytest.importorskip("triton")  # for its ptxas
    tiling = choose(head_dim, head_dim, 16, False, p_path)
    _, ptx = compiled(kernel.launch, [tiling, forward.ELEMENTS[BF16]], kernel.examples())
    report = assemble(ptx)
    assert report.count(" 0 bytes spill stores") == 2 and "serialized" not in report and "ignored" not in report
    assert ("stmatrix" in ptx) == (p_path == "shared")


def test_a_second_process_would_load_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load, tiling = forward._compiled.__wrapped__, choose(64, 64, 1, True, block_n=16)
    assert callable(load(tiling, BF16))
    monkeypatch.delattr(cute_tools, "compile_for_hopper")
    assert callable(load(tiling, BF16))
    with pytest.raises(NameError):
        load(tiling, FP16)


@needs_gcc
def test_the_p_path_experiment_emulated(tmp_path):
    emulated = [f"backend._target_={FIXTURES}/emulated_cute.py:attention", "backend.devices=[cpu]", "device=cpu"]
    typed = ["experiment=fmha_p_path", "shape=hd64", "kernel.normalize=false", "timer=none", "-m"]
    done = run(tmp_path, *typed, *emulated, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert [(x["status"], x["knobs"]["p_path"]) for x in done.records] == [("pass", "registers"), ("pass", "shared")]
    figures = done.records[0]["metrics"]
    assert figures["out_max"] == pytest.approx(figures["true_max"], rel=0.01) and "cosine 0.99999" in done.out
    assert figures["exp_lse"] == pytest.approx(math.exp(figures["lse"])) and 4 < figures["lse"] < 7


def test_the_multihead_experiment():
    heads = [case.head for case in plan("experiment=fmha_multihead")]
    found = [(head["dims"]["heads"], head["dims"]["batch"], head["knobs"]["per_head"]) for head in heads]
    assert found == [(*sizes, apart) for sizes in ((1, 1), (2, 1), (8, 2)) for apart in (False, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case[1] != torch.float32 and case[0][5] % 8 == 0], ids=str)
def test_under_the_runner(hopper, case):
    check(attention, case, hopper)


@pytest.mark.gpu
def test_memory_is_the_outputs(hopper):
    record = check(attention, ((2, 8, 1, 1024, 1024, 128), BF16, {}, CASES[0][3]), hopper)
    assert record["peak_mib"] == 4 + 1 / 16


@pytest.mark.gpu
def test_past_two_to_the_31(hopper):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    q, k, v = fmha.inputs(2**16 + 3, 2, 1, 128, 8, 128, BF16, hopper).values()
    assert not faults([x[-2:] for x in attention(q, k, v)], {"q": q[-2:], "k": k[-2:], "v": v[-2:]})
    del q
    torch.cuda.empty_cache()
