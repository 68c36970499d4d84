"""`runner.ops`: the ops' contract with PyTorch, the choice of a language, and the plans that calls reuse."""

import gc
import itertools
import subprocess
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
from harness import ROOT
from hopper import interpret, needs_triton
from ops_cases import BF16, INPUTS, Dispatched, assert_same, check_op
from torch.utils._pytree import tree_leaves

from runner import ops
from runner.kernels.common import devices, library, plans
from runner.references import dsa_index, fmha

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
DIFFERENTIABLE = "attention", "scaled_dot_product_attention", "index_scores", "mamba3_mimo"
OF_INTEGERS = ("index_topk", "nvfp4_decode", "nvfp4_linear")
FORWARD_ONLY = [name for name in INPUTS if name not in (*DIFFERENTIABLE, *OF_INTEGERS)]


def test_every_function_is_exported_documented_and_tried_here():
    # The step changes its inputs, so it is tried in test_mamba3_step.py.
    others = ["H3Layer", "Layout", "Mamba3State", "mamba3_step", "register_with_transformers"]
    assert sorted(ops.__all__) == sorted([*others, *INPUTS])
    page = (ROOT / "docs" / "ops.md").read_text()
    assert all("Args:" in getattr(ops, name).__doc__ and f"`{name}`" in page for name in INPUTS)


def test_importing_it_imports_no_kernel_language():
    program = "import sys, runner.ops; print({'triton', 'cutlass', 'tilelang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "set()"


@needs_triton
def test_opcheck_and_fullgraph_interpreted():
    assert "all right" in interpret("ops_cases.py")


@pytest.mark.parametrize("name", FORWARD_ONLY)
@pytest.mark.parametrize("where", ["cpu", "meta"])  # meta takes the path that torch.compile traces
def test_asking_for_a_gradient_raises(name, where):
    values = {key: x.to(where) if torch.is_tensor(x) else x for key, x in INPUTS[name](CPU).items()}
    next(iter(values.values())).requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{name} has no backward"):
        getattr(ops, name)(**values)


@pytest.mark.parametrize("name", ["x", "weight"])
def test_the_fp8_linear_refuses_an_operand_at_an_odd_address(name):
    values = INPUTS["fp8_linear"](CPU)
    odd = values[name].new_empty(values[name].numel() + 1)[1:].view_as(values[name])
    with pytest.raises(NotImplementedError, match="multiples of 16 bytes"):
        ops.fp8_linear(**values | {name: odd})


def test_index_scores_has_no_backward_in_fp8():
    values = {name: x.to("meta") for name, x in dsa_index.inputs(1, 5, 9, 2, 32, dsa_index.FP8, CPU).items()}
    for name in ("weights", "k_scale"):
        with pytest.raises(NotImplementedError, match="no backward"):
            ops.index_scores(**values | {name: values[name].clone().requires_grad_()})


@needs_triton
@pytest.mark.parametrize("name", [name for name in INPUTS if name != "fp8_linear"])
def test_a_cpu_tensor_is_refused_and_not_handed_to_pytorch(name):
    with pytest.raises(NotImplementedError, match=r"needs CUDA tensors|Hopper GPU"):
        getattr(ops, name)(**INPUTS[name](CPU))
    with pytest.raises(ValueError, match="language must be"):
        getattr(ops, name)(**INPUTS[name](CPU), language="rust")


@pytest.fixture
def chosen(monkeypatch):
    """The languages that attention launches in, on what passes for Hopper."""
    cute = pytest.importorskip("runner.kernels.fmha.cute.forward")
    triton = pytest.importorskip("runner.kernels.fmha.triton_forward")
    from emulator.launchers import as_hopper

    launched = []
    monkeypatch.setattr(cute, "_compiled", lambda *_: lambda *_: launched.append("cute"))
    monkeypatch.setattr(triton, "Launcher", lambda *_, **__: lambda *_: launched.append("triton"))
    monkeypatch.setattr(devices, "current_stream", lambda _: 0)
    with as_hopper():
        yield launched


def test_the_fastest_language_that_takes_the_inputs_is_chosen(chosen):
    for head_dim, dtype, language in (
        (64, BF16, None),
        (67, BF16, None),
        (64, torch.float32, None),
        (64, BF16, "triton"),
    ):
        ops.attention(**fmha.inputs(1, 1, 1, 8, 8, head_dim, dtype, CPU), language=language)
    assert chosen == ["cute", "triton", "triton", "triton"]
    with pytest.raises(NotImplementedError, match=r"cute: takes bf16 and fp16"):
        ops.attention(**fmha.inputs(1, 1, 1, 8, 8, 64, torch.float32, CPU), language="cute")
    with pytest.raises(ValueError, match="Hkv dividing H"):
        ops.attention(**fmha.inputs(1, 3, 2, 8, 8, 64, BF16, CPU))


def test_a_language_that_is_not_installed_is_passed_over_unless_it_is_forced(chosen):
    x, candidates = torch.ones(1), {"cute": library.plan_in("absent:plan"), "triton": lambda x: "triton's plan"}
    assert library.first_that_takes("op", candidates, None, x) == "triton's plan"
    with pytest.raises(NotImplementedError, match="absent, which is not installed"):
        library.first_that_takes("op", candidates, "cute", x)


def test_a_rocm_device_is_not_hopper(chosen, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    values = fmha.inputs(1, 1, 1, 8, 8, 64, BF16, CPU)
    ops.attention(**values)
    assert chosen == ["triton"] and not devices.is_hopper(values["q"])


@pytest.fixture
def planning():
    """CPU tensors pass for a GPU's, for which plans are kept."""
    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, get_device=lambda _: 0),
        mock.patch.object(torch.cuda, "set_device", int),
        mock.patch.multiple(plans, current_device=int, _thread=threading.local()),
    ):
        yield


def test_a_plan_serves_only_the_layout_and_options_that_it_was_made_for(monkeypatch, planning):
    made = []
    call = plans.planned(lambda x, option: made.append(option) or torch.neg)
    x = torch.ones(8, 16)
    calls = [(x, 1), (x, True), (x, 2), (x[:4], 1), (x.T.contiguous().T, 1), (x.int(), 1)]
    calls += [(torch.ones(129)[1:].view(8, 16), 1), (x.clone().requires_grad_(), 1)]
    for tensor, option in calls * 2:
        call((tensor,), option)
    assert call((2 * x,), 1).sum() == -256 and len(made) == len(calls)
    monkeypatch.setattr(plans, "MOST_PLANS", 2)
    call((x,), 3), call((x,), 1), call((x,), [1])
    assert made[len(calls) :] == [3, 1, [1]]


def test_each_call_gets_its_own_plan_whichever_call_came_before(planning):
    def layouts(*tensors):
        return [x if x is None else plans._layout(x) for x in tensors]

    made, x, flat = [], torch.ones(8, 16), torch.ones(131)
    call = plans.planned(lambda *tensors: made.append(own := layouts(*tensors)) or (lambda *_: own))
    others = [x.clone(), x[:4], x[None], x.T.contiguous().T, x.int(), x.clone().requires_grad_()]
    others += [flat[1:129].view(8, 16), flat[2:130].view(8, 16)]
    calls = [(x, other, None) for other in others] + [(x, None, other) for other in others]
    for pair in itertools.product([*calls, (x, x, None)], repeat=2):
        assert [call(tensors) for tensors in pair] == [layouts(*tensors) for tensors in pair]
    assert len(made) == len(calls)


def test_the_dispatcher_is_left_out_only_where_it_has_nothing_to_do():
    op = mock.Mock(_schema=torch.ops.runner.attention.default._schema, return_value="dispatched")
    call, x = library._with_shortcut(op, lambda *types: lambda *_: "direct"), torch.ones(1)
    arguments = [x, x, torch.nn.Parameter(x), True, True, None, 0.5, 3, *[None] * 6]
    assert call(*arguments) == "dispatched"
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert call(*arguments) == "direct"
        for place, other in ((1, x.as_subclass(type("Subclass", (torch.Tensor,), {}))), (6, 1), (7, 3.0)):
            assert call(*arguments[:place], other, *arguments[place + 1 :]) == "dispatched"
        for watcher in (Dispatched(), torch.device("cpu"), torch.autograd.profiler.profile()):
            with watcher:
                assert call(*arguments) == "dispatched"


def test_a_call_that_skips_the_dispatcher_shares_the_plan_of_one_that_does_not(planning):
    made, x = [], torch.ones(3)
    op = library.define(
        "test_scaled", "Tensor x, float by, Tensor? y", "Tensor", None, lambda *given: made.append(given) or torch.mul
    )
    assert op(x, 0.5, 2 * x, "any").sum() == torch.ops.runner.test_scaled(x, 0.5, 2 * x, "any").sum() == 6
    assert [given[2:] for given in made] == [(0.5, "any")]


CALLS = [(name, None) for name in INPUTS]
CALLS += [(name, "triton") for name in ("attention", "index_scores", "sparse_attention", "vsa")]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "language"), CALLS)
def test_on_a_gpu(hopper, name, language):
    function, values = getattr(ops, name), INPUTS[name](hopper) | {"language": language}
    first_result = function(**values)
    assert_same(
        function(**{key: x.clone() if torch.is_tensor(x) else x for key, x in values.items()}), first_result
    )  # by the plan, at other addresses

    results = []
    thread = threading.Thread(target=lambda: results.append(function(**values)))
    thread.start(), thread.join()
    assert_same(results[0], first_result)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(**values)
    for key, x in INPUTS[name](hopper).items():
        if torch.is_tensor(x):
            values[key].copy_(x)
    graph.replay()
    assert_same(captured, function(**values))
    assert not torch.equal(tree_leaves(captured)[0], tree_leaves(first_result)[0])
    check_op(name, values, "inductor")


@pytest.mark.gpu
def test_tritons_hooks_see_every_launch(hopper, monkeypatch):
    import triton

    values, seen = INPUTS["swiglu"](hopper), []
    expected = ops.swiglu(**values)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [seen.append])
    assert_same(ops.swiglu(**values), expected)
    assert [launch.get()["name"] for launch in seen] == ["_swiglu"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "language"), CALLS)
def test_a_plan_keeps_no_tensor_alive(hopper, name, language):
    with torch.no_grad():  # which no other test has planned under
        values = INPUTS[name](hopper)
        getattr(ops, name)(**values, language=language)
    references = [weakref.ref(x) for x in values.values() if torch.is_tensor(x)]
    del values
    gc.collect()
    assert not any(reference() is not None for reference in references)
