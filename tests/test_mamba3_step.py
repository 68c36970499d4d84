"""Mamba-3's one-token step."""

import contextlib

import pytest
import torch
from attention_cases import failures
from harness import trial
from mamba3_cases import BARE, BF16, CPU, FP16, FP32, cast, draw, widened
from ops_cases import assert_same
from test_mamba3_training import tokens, without_state

from runner import ops
from runner.kernels.mamba3_step.step import backend
from runner.measure.spec import Recipe
from runner.references import mamba3_mimo as mamba
from runner.references import mamba3_step as reference

# (B, H, G, N, P, R, divisor), dtype, options of the inputs, pairwise, layout
EMULATED = [
    ((1, 2, 1, 128, 64, 4, 2), BF16, {}, True, None),
    ((3, 2, 2, 22, 37, 3, 2), FP32, BARE, False, "interleaved"),
]
CASES = [
    *EMULATED,
    ((16, 32, 1, 128, 64, 4, 4), BF16, {}, False, "padded"),
    ((40, 6, 2, 256, 128, 8, 4), FP16, {"decay": 1000.0}, True, None),
    ((1, 1, 1, 2, 1, 1, 2), BF16, {"decay": 0.0}, True, None),
    ((200, 3, 3, 132, 300, 1, 4), FP32, {}, True, None),
]


def judged(function, case, device):
    sizes, dtype, options, pairwise, layout = case
    operator = {"positional": [], "inplace": mamba.STATE, "options": {"pairwise": pairwise}}
    make = lambda: cast(reference.inputs(*sizes, device, **options), dtype)  # noqa: E731
    return trial(function, make, reference.step, device, operator=operator, timer="none", recipe=Recipe(layout=layout))


def launches():
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    from mamba3_launches import emulated_launches

    return emulated_launches()


@pytest.mark.parametrize("pairwise", [True, False])
def test_in_the_reference_steps_are_the_layer(pairwise):
    values = widened(draw((2, 9, 4, 2, 16, 8, 3, 4), FP32, state=True))
    expected, *final = mamba.chunked(**values)
    if not pairwise:
        values |= {name: mamba.to_halves(values[name]) for name in ("q", "k", "q_bias", "k_bias", "state_h", "state_k")}
        final[1:3] = map(mamba.to_halves, final[1:3])
    y = torch.stack([reference.step(**reference.token_of(values, t), pairwise=pairwise) for t in range(9)], 1)
    angle, *others = (values[name] for name in mamba.STATE)
    torch.testing.assert_close([y, mamba.wrap(angle), *others], [expected, *final], atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("kept", mamba.STATE)
def test_leaving_a_part_of_the_state_as_it_was_is_wrong(kept):
    record = judged(
        lambda **x: reference.step(**x | {kept: x[kept].clone()}), ((2, 4, 2, 32, 16, 2, 4), *EMULATED[0][1:]), CPU
    )
    assert record["status"] == "wrong" and kept in record["reason"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s._replace(h=s.h.mT), r"state.h \[2, 4, 8, 16\]"),
        (lambda s: s._replace(h=s.h.bfloat16()), "state.h .* got .*bfloat16"),
        (lambda s: s._replace(angle=s.angle.double()), "state.angle"),
        (lambda s: s._replace(k=s.k.transpose(1, 2)), "state.k"),
        (lambda s: s._replace(v=s.v[:1]), "state.v"),
        (lambda s: s._replace(h=s.h[:1].expand_as(s.h)), "state.h is updated in place"),
        (lambda s: s[:3], "four tensors"),
    ],
)
def test_a_wrong_state_is_refused_by_name_and_left_as_it_was(change, words, device):
    values, state = without_state(cast(reference.inputs(2, 4, 2, 16, 8, 2, 4, device), BF16))
    state = change(state)
    before = [x.clone() for x in state]
    with pytest.raises(ValueError, match=words):
        ops.mamba3_step(**values, state=state)
    assert_same(list(state), before)


@pytest.mark.slow
@pytest.mark.parametrize("case", EMULATED, ids=str)
def test_emulated(case):
    sizes, dtype, options, pairwise, layout = case
    values = cast(reference.inputs(*sizes, CPU, **options), dtype)

    def outcome(function, given):
        given = {name: torch.stack([x, x], -1)[..., 0] if layout else x.clone() for name, x in given.items()}
        return function(**given, pairwise=pairwise), *(given[name] for name in mamba.STATE)

    with launches():
        found = outcome(backend, values)
    assert not failures(found, outcome(reference.step, values), outcome(reference.step, widened(values)))


def prefill_then_steps(sizes, steps, device):
    torch.manual_seed(0)
    values, prefix = draw(sizes, BF16, device, decay=0.1), sizes[1] - steps
    with launches() if device == CPU else contextlib.nullcontext():
        y, state = ops.mamba3_mimo(**tokens(values, 0, prefix), return_state=True)
        later = [ops.mamba3_step(**reference.token_of(values, prefix + t), state=state) for t in range(steps)]
    values |= {name: torch.zeros_like(x) for name, x in zip(mamba.STATE, state, strict=True)}
    plain, oracle = mamba.chunked(**values), mamba.chunked(**widened(values))
    found = torch.cat([y, torch.stack(later, 1)], 1), mamba.wrap(state.angle), *state[1:]
    assert not failures(found, plain, oracle)


@pytest.mark.slow
def test_prefill_then_steps_is_a_longer_prefill_emulated():
    prefill_then_steps((1, 21, 2, 1, 128, 64, 4, 2), 2, CPU)


@pytest.mark.gpu
def test_prefill_then_steps_is_a_longer_prefill(hopper):
    prefill_then_steps((2, 400, 4, 2, 128, 64, 4, 2), 150, hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_a_gpu(hopper, case):
    record = judged(backend, case, hopper)
    assert record["status"] == "pass", record["reason"]


@pytest.mark.gpu
def test_it_updates_the_state_when_compiled_and_in_a_graph(hopper):
    values, first = without_state(cast(reference.inputs(2, 4, 1, 128, 64, 4, 2, hopper), BF16))

    def twice(state):
        return ops.mamba3_step(**values, state=state), ops.mamba3_step(**values, state=state)

    states = [[x.clone() for x in first] for _ in range(3)]
    expected, compiled = twice(states[0]), torch.compile(twice, fullgraph=True)(states[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = twice(states[2])
    graph.replay()
    assert_same([compiled, states[1], captured, states[2]], [expected, states[0]] * 2)
    assert not torch.equal(*expected)


@pytest.mark.gpu
def test_past_two_to_the_31(hopper):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    values, state = without_state(cast(reference.inputs(1, 32, 1, 128, 64, 4, 2, hopper), BF16))

    def last(batch):
        many = {name: x.expand(batch, *x.shape[1:]) for name, x in values.items() if x.shape[0] == 1}
        own = [x.repeat_interleave(batch, 0) for x in state]
        return [x[-1].clone() for x in (ops.mamba3_step(**values | many, state=own), *own)]

    assert_same(last(8200), last(8))
    torch.cuda.empty_cache()
