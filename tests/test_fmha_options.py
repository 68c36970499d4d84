"""What models ask of attention: a scale, a window, a soft cap, packed sequences, and padded or paged caches."""

import importlib
import itertools
import shutil

import pytest
import torch
from attention_cases import BF16, CPU, failures, widened
from fmha_option_cases import FEW, MANY, PAGED, check_bad_offsets, check_case, check_packed_sequences_are_apart
from hopper import interpret, needs_triton

from runner import ops
from runner.references import fmha


def sequences(values):
    """Each one's batch item, its queries' rows, and the item and the row of each of its keys."""
    given = {name: x.tolist() for name, x in values.items() if not x.is_floating_point()}
    if "cu_seqlens_q" in given:
        for rows, keys in zip(*map(itertools.pairwise, given.values()), strict=True):
            yield 0, range(*rows), [(0, j) for j in range(*keys)]
        return
    (batch, _, q_len, _), size = values["q"].shape, values["k"].shape[2]
    for b in range(batch):
        keys = range(given.get("kv_starts", [0] * batch)[b], given.get("kv_lens", [size] * batch)[b])
        table = given.get("page_table")
        yield b, range(q_len), [(table[b][j // size], j % size) if table else (b, j) for j in keys]


@pytest.mark.parametrize(
    "drawing", [{}, {"lengths": "packed"}, {"lengths": "padded"}, PAGED | {"page_size": 4}], ids=str
)
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 3), (True, 3)])
def test_the_reference_and_the_cost_against_the_definition(drawing, causal, window):
    sizes, pairs = (3, 2, 1, 6, 9, 8), 0
    values = fmha.inputs(*sizes, torch.float64, CPU, value_dim=4, **drawing)
    result = fmha.reference(**values, causal=causal, window=window, scale=0.7, softcap=2.0)
    q, k, v = (values[name] for name in "qkv")
    for b, rows, keys in sequences(values):
        for i, row in enumerate(rows):
            own = i + len(keys) - len(rows)
            seen = [x for j, x in enumerate(keys) if (j <= own or not causal) and abs(j - own) < (window or 99)]
            items, places = torch.tensor(seen, dtype=torch.int64).view(-1, 2).T
            scores = 2 * (0.7 * q[b, :, row] @ k[items, 0, places].T / 2).tanh()
            torch.testing.assert_close(result["out"][b, :, row], scores.softmax(1) @ v[items, 0, places])
            torch.testing.assert_close(result["lse"][b, :, row], scores.logsumexp(1))
            pairs += scores.numel()
    assert fmha.cost(*sizes, BF16, causal=causal, window=window, value_dim=4, **drawing)["flops"] == 2 * pairs * (8 + 4)


def int32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@needs_triton
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"window": 0}, "window must be a whole number above 0"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"kv_lens": int32(3)}, r"kv_lens \[2\].* got \[3\]"),
        ({"kv_lens": int32(2).long()}, "kv_lens must be int32"),
        ({"page_table": int32(2, 4)}, "needs kv_lens"),
        ({"page_table": int32(3, 4), "kv_lens": int32(2)}, r"page_table \[2, pages\].* got \[3, 4\]"),
        ({"cu_seqlens_q": int32(3)}, "cu_seqlens_q and cu_seqlens_k alone"),
        ({"cu_seqlens_q": int32(3), "cu_seqlens_k": int32(4)}, r"got \[3\] and \[4\]"),
        ({"cu_seqlens_q": int32(3), "cu_seqlens_k": int32(3)}, r"one batch item.* got \[2, 1, 8, 64\]"),
    ],
)
def test_arguments_that_do_not_fit_are_named(keywords, words):
    with pytest.raises(ValueError, match=words):
        ops.attention(**fmha.inputs(2, 1, 1, 8, 8, 64, BF16, CPU), **keywords)


@pytest.mark.slow
@needs_triton
def test_triton_interpreted():
    assert "all right" in interpret("fmha_option_cases.py")


@pytest.fixture(params=["cute-emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cute", "triton"))])
def kernel(request):
    """A kernel, and the device that it runs on."""
    torch.manual_seed(0)
    if request.param == "triton":
        yield importlib.import_module("runner.kernels.fmha.triton_forward").attention, request.getfixturevalue("gpu")
        return
    forward = pytest.importorskip("runner.kernels.fmha.cute.forward")
    if request.param == "cute":
        yield forward.attention, request.getfixturevalue("hopper")
        return
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    from emulator.for_cute import cute_launches

    with cute_launches(forward):
        yield forward.attention, CPU


@pytest.mark.slow
@pytest.mark.parametrize("case", FEW, ids=str)
def test_options(kernel, case):
    check_case(kernel[0], case, kernel[1])


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_packed_sequences_are_apart, check_bad_offsets])
def test_sequences_stay_in_their_bounds(kernel, check):
    check(*kernel)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["cute-emulated"], indirect=True)
def test_a_launch_leaves_its_counter_at_zero(kernel, monkeypatch):
    counter, uses = int32(2), []
    monkeypatch.setattr(
        "runner.kernels.fmha.cute.forward.kept_counter", lambda *_: uses.append(1) or counter.data_ptr()
    )
    check_case(kernel[0], ((9, 2, 1, 4, 4, 64), *FEW[0][1:]), CPU)
    assert uses and not counter.any()


@pytest.mark.gpu
def test_streams_that_run_at_once_have_counters_of_their_own(hopper):
    values = fmha.inputs(8, 8, 2, 1500, 1500, 128, BF16, hopper)
    expected, results = ops.attention(**values, causal=True), []
    assert not failures(expected, *(fmha.reference(**x, causal=True) for x in (values, widened(values))))
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 4:
        with torch.cuda.stream(stream):
            results.append(ops.attention(**values, causal=True))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [expected] * len(results), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cute", "triton"])
@pytest.mark.parametrize("case", MANY, ids=str)
def test_options_at_larger_sizes(hopper, language, case):
    torch.manual_seed(0)
    check_case(lambda **values: ops.attention(**values, language=language), case, hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cute", "triton"])
@pytest.mark.parametrize("case", [MANY[7], MANY[13]], ids=["packed", "paged"])
def test_a_graph_follows_the_lengths_at_each_replay(hopper, language, case):
    sizes, dtype, drawing, options = case
    values = fmha.inputs(*sizes, dtype, hopper, **drawing)
    ops.attention(**values, **options, language=language)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.attention(**values, **options, language=language)
    for _ in range(2):
        for name in values.keys() & {"kv_lens", "cu_seqlens_q", "cu_seqlens_k"}:
            values[name] //= 2
        graph.replay()
        assert not failures(result, fmha.reference(**values, **options), fmha.reference(**widened(values), **options))


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cute", "triton"])
def test_pages_and_packed_keys_past_two_to_the_31(hopper, language):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB")
    pages = 2**18 + 4
    cache = torch.empty(pages, 16, 4, 128, dtype=BF16, device=hopper)
    cache[-4:].normal_()
    q, flat = torch.randn(1, 16, 2, 128, dtype=BF16, device=hopper), cache.flatten(0, 1)[None].transpose(1, 2)
    true = fmha.reference(q.double(), *[flat[:, :, -64:-4].double()] * 2)["out"]
    paged = {"kv_lens": [60], "page_table": [[*range(pages - 4, pages)]]}
    packed = {"cu_seqlens_q": [0, 2], "cu_seqlens_k": [16 * pages - 64, 16 * pages - 4]}
    for k, indices in ((cache.transpose(1, 2), paged), (flat, packed)):
        indices = {name: torch.tensor(x, dtype=torch.int32, device=hopper) for name, x in indices.items()}
        out, _ = ops.attention(q, k, k, **indices, language=language)
        torch.testing.assert_close(out.double(), true, atol=0.02, rtol=0)
    del cache, flat, k
    torch.cuda.empty_cache()
