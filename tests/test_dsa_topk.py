import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from hopper import interpret, needs_triton
from topk_cases import check_selection, check_whole, hard_rows, odd_ranges, stable_topk

from runner import ops
from runner.kernels.common.library import imported
from runner.kernels.dsa_index import topk as chunked
from runner.references import dsa_index, dsa_topk

CPU, BF16, FP8 = torch.device("cpu"), torch.bfloat16, dsa_index.FP8
LANGUAGES = pytest.mark.parametrize("language", ["cuda", "triton"])


def test_the_reference_against_the_definition(monkeypatch):
    monkeypatch.setattr(dsa_topk, "SCORES_PER_PIECE", 40)
    values = dsa_topk.inputs(2, 7, 19, 9, 4, 4, torch.float64, CPU, "packed")
    indices, topk = dsa_topk.reference(**values), values.pop("topk")
    scores = dsa_index.reference(**values)
    for b, s in torch.ones(2, 7).nonzero().tolist():
        best = sorted(range(values["start"][s], values["end"][s]), key=lambda t: -scores[b, s, t])[:topk]
        assert indices[b, s].tolist() == sorted(best) + [-1] * (topk - len(best))


def test_the_rule_takes_any_order_and_any_tie_but_no_fault():
    values = dsa_topk.inputs(1, 4, 50, 8, 16, 6, BF16, CPU, "causal")
    right, topk = dsa_topk.reference(**values), values.pop("topk")
    rule = partial(dsa_topk.same_scores, expected=right, **values)
    assert rule(right.flip(2)) is None and "int32" in rule(right.long())
    runner_up = dsa_index.reference(**values)[0, 2].topk(topk + 1).indices[-1]
    for key, words in (
        (right[0, 2, 1], "repeats"),
        (49, "outside"),
        (-2, "outside"),
        (-1, "few"),
        (runner_up, "better"),
    ):
        wrong = right.clone()
        wrong[0, 2, 0] = key
        assert rule(wrong).startswith("row 2 of batch item 0") and words in rule(wrong)
    values["k"][:] = values["k"][0]
    assert rule(right) is None and rule(torch.arange(topk).int().expand_as(right)) is None


@pytest.mark.parametrize(("b", "sq", "h", "rows"), [(1, 4096, 64, 512), (7, 3, 4, 10), (2, 1001, 8, 100), (3, 5, 1, 1)])
def test_chunks_take_each_row_once_and_the_first_is_largest(b, sq, h, rows):
    taken, chunks = torch.zeros(b, sq), chunked._chunks(b, sq, h, rows)
    for chunk in chunks:
        taken[chunk] += 1
        assert 0 < taken[chunk].numel() <= taken[chunks[0]].numel() <= rows
    assert (taken == 1).all()


def test_bad_arguments_and_no_keys():
    q, weights, k = dsa_index.inputs(2, 5, 9, 3, 16, BF16, CPU).values()
    with pytest.raises(ValueError, match="topk must be"):
        ops.index_topk(q, weights, k, topk=0)
    with pytest.raises(ValueError, match="expected q"):
        ops.index_topk(q, weights, k[..., :8])
    with pytest.raises(NotImplementedError, match="takes bf16"):
        ops.index_topk(q.double(), weights.double(), k.double())
    assert ops.index_topk(q.requires_grad_(), weights, k[:0], topk=3).tolist() == [[[-1] * 3] * 5] * 2


@pytest.mark.slow
@needs_triton
def test_triton_interpreted():
    assert "all right" in interpret("topk_cases.py")


@contextlib.contextmanager
def emulated_cuda(processors):
    """The kernels may touch only the tensors that a launch was given."""
    pytest.importorskip("runner.kernels.common.nvrtc")
    from emulator.launchers import as_hopper, nvrtc_launches

    from runner.kernels.dsa_index import cuda_forward, cuda_select

    with nvrtc_launches(cuda_forward), nvrtc_launches(cuda_select), as_hopper(processors):
        yield cuda_select


@pytest.mark.slow
def test_cuda_selection_emulated():
    with emulated_cuda(1) as select:
        check_selection(select.plan, hard_rows(4802)[:, [0, 3, 5, 7]], 300)
        check_selection(select.plan, hard_rows(101), 20, *odd_ranges(101))


@pytest.mark.slow
def test_cuda_selects_from_one_chunk_while_it_scores_the_next_emulated():
    with emulated_cuda(3), mock.patch.multiple(chunked, SCRATCH=2 * 8 * 136, _hides_selection=lambda *_: True):
        plan = partial(chunked._plan_chunks, "cuda")

        def call(q, weights, k, start, end, topk):
            return plan(q, weights, k, None, start, end, topk)(q, weights, k, None, start, end)

        check_whole(call, (1, 17, 136, 64, 16, 9), BF16, CPU, "packed")


@pytest.mark.gpu
@LANGUAGES
@pytest.mark.parametrize(
    ("sk", "topk"), [(301, 40), (4803, 300), (32768, 2048), (200003, 2048), (20011, 5000), (9000, 1)]
)
def test_hard_rows_on_a_gpu(hopper, language, sk, topk):
    plan = imported(f"dsa_index.{language}_select:plan")
    check_selection(plan, hard_rows(sk, hopper), topk, *odd_ranges(sk, hopper))
    check_selection(plan, torch.cat([hard_rows(sk, hopper)] * 20), topk)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("language", "sizes", "dtype", "ranges", "keys"),
    [
        ("cuda", (1, 1500, 32768, 64, 128, 2048), BF16, "none", "distinct"),
        ("cuda", (2, 1101, 40003, 64, 128, 2048), FP8, "packed", "distinct"),
        ("cuda", (1, 6000, 9001, 64, 128, 2048), BF16, "causal", "crowded"),
        ("cuda", (1, 1500, 32768, 64, 128, 2048), BF16, "causal", "equal"),
        ("cuda", (10, 130, 32768, 64, 128, 512), BF16, "causal", "few"),
        ("cuda", (16, 1, 32768, 64, 128, 2048), FP8, "none", "distinct"),
        ("cuda", (3, 2011, 7777, 4, 32, 100), torch.float16, "packed", "distinct"),
        ("triton", (3, 2011, 7777, 4, 32, 100), torch.float32, "packed", "distinct"),
    ],
)
def test_on_a_gpu_it_is_the_topk_of_our_scores_within_its_memory(hopper, language, sizes, dtype, ranges, keys):
    function = partial(ops.index_topk, topk=sizes[-1], language=language)
    values, indices = check_whole(function, sizes, dtype, hopper, ranges, keys)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    again = function(**values)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= 2**27 + again.nbytes
    assert torch.equal(again, indices)
    scores = ops.index_scores(**values, language=language)
    for rows in torch.arange(sizes[1], device=hopper).split(500 // sizes[0]):
        bounds = [values[name][rows] for name in ("start", "end") if name in values]
        assert torch.equal(indices[:, rows], stable_topk(scores[:, rows], sizes[-1], *bounds))


@pytest.mark.gpu
def test_under_torch_compile_and_in_a_cuda_graph(hopper):
    values = dsa_topk.inputs(1, 1100, 32768, 64, 128, 2048, BF16, hopper, "causal")
    expected, graph = ops.index_topk(**values), torch.cuda.CUDAGraph()
    assert torch.equal(torch.compile(ops.index_topk, fullgraph=True, backend="aot_eager")(**values), expected)
    with torch.cuda.graph(graph):
        indices = ops.index_topk(**values)
    graph.replay()
    assert torch.equal(indices, expected)
