"""Our sparse attention, the layer around it and FP4 attention: their sm_90a code emulated, or on a GPU."""

import contextlib
import math

import pytest
import torch
from attention_cases import BF16, CPU, FP16, NARROW, ODD, RAGGED, TILE256, WIDE, failures, widened
from harness import QUICK, run
from hopper import SHARED_MEMORY, assemble, compiling_for_hopper
from test_planning import plan

from runner.references import fp4_attention, sparse_attention, vsa
from runner.references.video_tiles import Layout

pytest.importorskip("triton")
from emulator.launchers import triton_launches

from runner.kernels.fp4_attention import triton_forward as fp4
from runner.kernels.sparse_attention import triton_forward as sparse
from runner.kernels.vsa import layer, triton_select

pytestmark = pytest.mark.slow


@pytest.fixture
def launches(device):
    torch.manual_seed(0)
    return contextlib.nullcontext if device.type == "cuda" else triton_launches


def sizes_for(device, *cases):
    """The emulator is slow, so only a GPU gets the larger layouts."""
    return [*cases, ODD, TILE256] if device.type == "cuda" else cases


@pytest.mark.parametrize(("sizes", "dtype"), [(RAGGED, BF16), (WIDE, BF16), (NARROW, FP16)], ids=str)
def test_sparse_attention(device, launches, sizes, dtype):
    for layout in sizes_for(device, sizes):
        values = sparse_attention.inputs(*layout, dtype, device)
        values["mask"][0, 0, -1] = False
        values["k"] = values["k"].transpose(1, 2).contiguous().transpose(1, 2)
        with launches():
            result = sparse.sparse_attention(**values)
        assert not failures(result, sparse_attention.attention(**values), sparse_attention.attention(**widened(values)))


@pytest.mark.parametrize(("sizes", "dtype"), [(RAGGED, BF16), (WIDE, BF16), (NARROW, FP16)], ids=str)
def test_the_layer(device, launches, sizes, dtype):
    for layout in sizes_for(device, sizes):
        values = vsa.inputs(*layout, dtype, device, sparsity=0.6)
        values["gate"] = (10 * values["gate"]).mT.contiguous().mT
        with launches():
            result = layer.vsa(**values)
        assert not failures(result, vsa.vsa(**values), vsa.vsa(**widened(values)))


def test_of_equal_scores_the_first_wins(device, launches):
    scores = torch.tensor([9, -1, 0.0, -2, -0.0, 0.0, 3], device=device).repeat(1, 1, 7, 1)
    weights = scores.clone()
    with launches():
        mask = triton_select.select(weights, 1, 3, 0.5)
    assert mask[0, 0].int().tolist() == [[1] * 7] + [[1, 0, 1, 0, 1, 0, 1]] * 6
    torch.testing.assert_close(weights, (scores / 2).softmax(3))


@pytest.mark.parametrize(
    ("sizes", "pattern", "options"),
    [
        (RAGGED, "dense", {}),
        (NARROW, "sparse", {"two_level": True, "smooth_q": "all"}),
        (RAGGED, "sparse", {"smooth_q": "block", "smooth_k": True}),
        (WIDE, "sparse", {}),
    ],
    ids=str,
)
def test_fp4_attention(device, launches, sizes, pattern, options):
    for layout in sizes_for(device, sizes):
        values = fp4_attention.inputs(*layout, BF16, device, pattern)
        with launches():
            result = fp4.fp4_attention(**values, **options)
        plain = fp4_attention.attention(**values, **options, blur=True)
        assert not failures(result, plain, fp4_attention.attention(**widened(values, torch.float32), **options))


def test_a_delta_s_of_zeros_changes_nothing(device, launches):
    values = fp4_attention.inputs(1, [10], 4, 4, 8, 64, 1, 64, BF16, device)
    with launches():
        out = fp4.fp4_attention(**values, zero_delta_s=True)
        assert fp4.effect_of_zeros(out, True, **values) == {"no_delta_s_max_abs_diff": 0}


def most_bytes(function, values, **keywords):
    """What a call allocates at its peak. Kernels are compiled, and not run."""
    from runner.checking.subject import Call
    from runner.timing.memory import peak_bytes

    with compiling_for_hopper():
        function(**values, **keywords)
        return peak_bytes(Call(lambda: function(**values, **keywords), lambda _: None), CPU)


def test_delta_s_is_allocated_only_on_request():
    values = fp4_attention.inputs(1, [], 16, 16, 16, 64, 1, 128, BF16, CPU)
    without, zeros = (most_bytes(fp4.fp4_attention, values, zero_delta_s=flag) for flag in (False, True))
    assert without == 4 * values["q"].nbytes and zeros - without == 4 * 32 * 4096


def test_the_layer_takes_under_half_the_memory_of_the_steps():
    values = vsa.inputs(1, [256, 414], 37, 15, 26, 64, 1, 128, BF16, CPU)
    steps = most_bytes(lambda **x: vsa.in_steps(lambda q, *_: torch.empty_like(q), **x), values)
    assert most_bytes(layer.vsa, values) < steps / 2


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (sparse.sparse_attention, sparse_attention.inputs),
        (layer.vsa, vsa.inputs),
        (fp4.fp4_attention, fp4_attention.inputs),
    ],
)
def test_the_multiplies_compile_to_wgmma(function, inputs):
    values = inputs(*RAGGED, BF16, CPU)
    with compiling_for_hopper() as compiled:
        function(**values)
    kernel = compiled[-1]
    assert "wgmma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_MEMORY
    assert "serialized" not in assemble(kernel.asm["ptx"])


def test_refusals():
    q, k, v, mask, sizes = sparse_attention.inputs(*NARROW, BF16, CPU).values()
    for arguments, error, words in (
        ((q, k.half(), v, mask, sizes), ValueError, "one dtype"),
        ((q, k, v, mask[0], sizes), ValueError, "bool mask"),
        ((q[:, :, 1:], k[:, :, 1:], v[:, :, 1:], mask, sizes), ValueError, "not 3 tiles"),
        ((q[..., :4], k[..., :4], v[..., :4], mask, sizes), NotImplementedError, "multiples of 8"),
        ((q, k, v, mask, sizes), NotImplementedError, "CUDA"),
    ):
        for function in (sparse.sparse_attention, fp4.fp4_attention):
            with pytest.raises(error, match=words):
                function(*arguments)
    with pytest.raises(ValueError, match="does not describe"):
        layer.vsa(q, k, v, v, Layout((3,), (4, 4, 4)))


@pytest.mark.gpu
def test_past_two_to_the_31(hopper):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    for function, inputs in ((layer.vsa, vsa.inputs), (fp4.fp4_attention, fp4_attention.inputs)):
        one = inputs(*ODD, BF16, hopper)
        count = math.ceil(2**31 / one["q"].numel()) + 1
        many = {name: x.expand(count, *x.shape[1:]) if torch.is_tensor(x) else x for name, x in one.items()}
        torch.testing.assert_close(function(**many)[-1], function(**one)[0], atol=0.01, rtol=0.01)
    torch.cuda.empty_cache()


def test_the_tile_check_on_whatever_this_machine_has(tmp_path):
    done = run(tmp_path, "experiment=h3_tile_check", "shape=even_tiles", "shape.heads=1", "-m", *QUICK)
    assert done.code == 0 and "rel_l2_vs_exact 0.1" in done.out and "tile_density 0.520" in done.out
    assert {record["kernel"] for record in done.records if record["status"] == "pass"} == {
        "fp4_attention",
        "sparse_attention",
    }


@pytest.mark.parametrize("name", ["h3_attention", "h3_density", "h3_block"])
def test_experiments_take_another_shape(name):
    assert {case.head["shape"] for case in plan(f"experiment={name}", "shape=tiny")} == {"tiny"}
