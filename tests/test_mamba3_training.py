"""Mamba-3's state, packed sequences and backward: in the reference, in Triton and in CUDA."""

from functools import partial

import pytest
import torch
from hopper import interpret, needs_triton
from mamba3_cases import BARE, BF16, FP16, FP32, assert_right, draw, judged, widened, with_gradients
from ops_cases import assert_same

from runner import ops
from runner.kernels.mamba3_mimo import layer
from runner.measure.spec import Recipe
from runner.references import mamba3_mimo as mamba

SMALL = (2, 45, 4, 2, 16, 8, 2, 4)
BY_TOKEN = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}
BOTH = {"state": True, "packed": True}


def tokens(values, start, end):
    return values | {name: values[name].narrow(axis, start, end - start) for name, axis in BY_TOKEN.items()}


def without_state(values):
    state = ops.Mamba3State(*(values[name] for name in mamba.STATE))
    return {name: x for name, x in values.items() if name not in mamba.STATE}, state


def test_in_the_reference_a_zero_state_is_none_and_two_halves_are_the_whole():
    values = widened(draw(SMALL, FP32, state=True))
    bare, state = without_state(values)
    zeros = dict(zip(mamba.STATE, map(torch.zeros_like, state), strict=True))
    torch.testing.assert_close(mamba.chunked(**bare, **zeros)[0], mamba.chunked(**bare), atol=0, rtol=0)
    first, *middle = mamba.chunked(**tokens(values, 0, 19), chunk_size=8)
    second, *final = mamba.chunked(**tokens(bare, 19, 45), **dict(zip(mamba.STATE, middle, strict=True)))
    torch.testing.assert_close((torch.cat([first, second], 1), *final), mamba.chunked(**values), atol=1e-12, rtol=1e-12)


def test_in_the_reference_a_packed_row_is_its_sequences():
    values = widened(draw(SMALL, FP32))
    row = values | {name: torch.cat(values[name].split(1), axis) for name, axis in BY_TOKEN.items()}
    y = mamba.chunked(**row, cu_seqlens=torch.tensor([0, 45, 45, 90]))
    torch.testing.assert_close(y.view_as(values["v"]), mamba.chunked(**values), atol=1e-12, rtol=1e-12)


@pytest.mark.slow
def test_the_reference_has_the_same_gradients_when_it_recomputes(monkeypatch):
    values = draw(SMALL, FP32, state=True)
    kept = with_gradients(partial(mamba.chunked, chunk_size=16), values)
    monkeypatch.setattr(mamba, "RECOMPUTED", 0)
    assert_same(with_gradients(partial(mamba.chunked, chunk_size=16), values), kept)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: {"initial_state": s._replace(h=s.h.mT)}, r"initial_state.h \[2, 4, 8, 16\]"),
        (lambda s: {"initial_state": s._replace(h=s.h.bfloat16())}, "initial_state.h .* got .*bfloat16"),
        (lambda s: {"initial_state": s._replace(angle=s.angle[:1])}, "initial_state.angle"),
        (lambda s: {"initial_state": s._replace(k=s.k.float())}, "initial_state.k"),
        (lambda s: {"initial_state": s._replace(v=None)}, "initial_state.v must be a tensor"),
        (lambda s: {"initial_state": s.h}, "four tensors"),
        (lambda s: {"cu_seqlens": torch.tensor([0, 45])}, "needs B = 1"),
        (lambda s: {"cu_seqlens": torch.tensor([0.0, 45.0])}, "int32 or int64"),
        (lambda s: {"cu_seqlens": [0, 45]}, "int32 or int64"),
    ],
)
def test_a_wrong_state_is_refused_by_name(change, words):
    values, state = without_state(draw(SMALL, BF16, state=True))
    with pytest.raises(ValueError, match=words):
        ops.mamba3_mimo(**values, **change(state))


@pytest.mark.parametrize("borders", [[1, 45], [0, 46], [0, 30, 20, 45]])
def test_wrong_borders_on_the_cpu_are_refused(borders):
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        ops.mamba3_mimo(**draw((1, *SMALL[1:]), BF16), cu_seqlens=torch.tensor(borders))


def test_no_tokens_leave_the_state_as_it_is():
    values, state = without_state(draw(SMALL, FP32, state=True))
    state.h.requires_grad_()
    y, final = ops.mamba3_mimo(**tokens(values, 0, 0), initial_state=state, return_state=True)
    assert y.shape == (2, 0, 4, 8)
    torch.testing.assert_close(final, state)
    torch.testing.assert_close(torch.autograd.grad(final.h.sum(), state.h)[0], torch.ones_like(state.h))


@pytest.mark.slow
@needs_triton
def test_triton_interpreted():
    assert "all right" in interpret("mamba3_cases.py")


@pytest.mark.slow
@needs_triton
def test_cuda_emulated():
    pytest.importorskip("cuda.bindings")
    from mamba3_launches import emulated_launches

    torch.manual_seed(0)
    values = draw((1, 19, 2, 1, 128, 64, 4, 2), BF16, state=True)
    assert_right(partial(layer.backend, "cuda"), values, emulated_launches)

    # Segments, and a sequence that is not finite next to the others.
    values = draw((1, 150, 1, 1, 48, 24, 2, 4), FP16, **BARE) | {"cu_seqlens": torch.tensor([0, 141, 150])}
    for name in ("k", "v", "angles"):
        values[name][:, 141:] = torch.nan
    with emulated_launches(), torch.no_grad():
        y = ops.mamba3_mimo(**values, language="cuda")
    expected = mamba.chunked(**widened(values))
    assert (y - expected)[:, :141].norm() < 1e-3 * expected[:, :141].norm()


# (B, S, H, G, N, P, R, divisor), dtype, options of the inputs
CASES = {
    "cuda": [
        ((2, 1001, 4, 2, 128, 64, 4, 2), BF16, {}),
        ((2, 1001, 4, 2, 128, 64, 4, 2), BF16, {"decay": 1000.0}),
        ((2, 1001, 4, 2, 128, 64, 4, 2), BF16, {"decay": 0.0}),
        ((3, 333, 4, 2, 128, 64, 4, 2), BF16, BOTH),
        ((70, 150, 4, 2, 128, 64, 4, 2), BF16, {"state": True}),
        ((2, 141, 6, 2, 48, 72, 2, 4), FP16, BARE | BOTH),
        ((1, 145, 3, 3, 96, 128, 8, 4), BF16, {"state": True}),
        ((1, 1, 1, 1, 16, 8, 2, 2), BF16, {}),
    ],
    "triton": [
        ((2, 301, 4, 2, 128, 64, 4, 2), BF16, BOTH),
        ((2, 333, 2, 1, 64, 32, 2, 4), FP32, {"decay": 1000.0}),
        ((1, 2048, 2, 1, 64, 32, 2, 4), FP32, {"decay": 0.0}),
        ((2, 141, 3, 3, 256, 68, 1, 4), FP16, BARE | {"state": True}),
        ((1, 77, 2, 1, 22, 7, 7, 2), BF16, {}),
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize(("language", "case"), [(name, case) for name in CASES for case in CASES[name]], ids=str)
def test_on_a_gpu(hopper, language, case):
    sizes, dtype, options = case
    recipe = Recipe(layout="padded", offset=1) if "gate" in options else Recipe()
    record = judged(language, lambda: draw(sizes, dtype, hopper, **options), hopper, backward=True, recipe=recipe)
    assert record["status"] == "pass", record["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("language", CASES)
def test_two_halves_are_the_whole(hopper, language):
    values = draw((2, 700, 4, 2, 128, 64, 4, 2), BF16, hopper, decay=0.01, state=True)

    def in_halves(**given):
        given, state = without_state(given)
        call = partial(ops.mamba3_mimo, return_state=True, language=language)
        first, state = call(**tokens(given, 0, 333), initial_state=state)
        second, state = call(**tokens(given, 333, 700), initial_state=state)
        return torch.cat([first, second], 1), *state

    assert_right(in_halves, values)


@pytest.mark.gpu
@pytest.mark.parametrize("language", CASES)
def test_tokens_outside_every_sequence_get_zeros(hopper, language):
    values = draw((1, 200, 4, 2, 128, 64, 4, 2), BF16, hopper)
    for name, axis in BY_TOKEN.items():
        values[name].narrow(axis, 150, 50).fill_(torch.nan)
    borders = torch.tensor([0, 37, 150], device=hopper)
    call = partial(ops.mamba3_mimo, cu_seqlens=borders, language=language)
    found = with_gradients(call, values)
    assert all(x.isfinite().all() for x in found.values())
    assert not found["out0"][:, 150:].any() and found["out0"][:, 149].all()
    assert not any(found[f"d{name}"].narrow(axis, 150, 50).any() for name, axis in BY_TOKEN.items())


@pytest.mark.gpu
def test_a_training_step_compiles_whole_and_is_repeatable(hopper):
    values = draw((3, 333, 4, 2, 128, 64, 4, 2), BF16, hopper, **BOTH)
    function = partial(layer.backend, "cuda")
    expected = with_gradients(function, values)
    assert_same(with_gradients(function, values), expected)
    compiled = torch.compile(lambda **x: function(**x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, values), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("language", CASES)
def test_past_two_to_the_31(hopper, language):
    """The states between chunks pass 2^31 elements. The last sequence must not depend on where it lies."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    values = draw((1, 1001, 4, 2, 128, 64, 4, 2), BF16, hopper)

    def last(batch):
        leaves = {name: values[name].expand(batch, *values[name].shape[1:]).requires_grad_() for name in BY_TOKEN}
        y = ops.mamba3_mimo(**values | leaves, language=language)
        return [x[-1].clone() for x in (y, *torch.autograd.grad(y, list(leaves.values()), leaves["z"].detach()))]

    assert_same(last(1050), last(70))
    torch.cuda.empty_cache()
