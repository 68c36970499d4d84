"""Our sparse attention in CuTe DSL, and the layer around it: their sm_90a code emulated, or on a GPU."""

import contextlib
import math
import shutil

import pytest
import torch
from attention_cases import BF16, CPU, FP16, NARROW, ODD, RAGGED, TILE256, WIDE, failures, widened
from hopper import assemble

from runner.references import sparse_attention, vsa

pytest.importorskip("cutlass.cute")
pytest.importorskip("triton")
from emulator.for_cute import compiled, cute_launches
from emulator.launchers import triton_launches

from runner.kernels.sparse_attention.cute import forward, kernel
from runner.kernels.sparse_attention.triton_pairs import build_pairs
from runner.kernels.vsa import layer

pytestmark = pytest.mark.slow
LAYOUTS = pytest.mark.parametrize(("sizes", "dtype"), [(RAGGED, BF16), (WIDE, BF16), (NARROW, FP16)], ids=str)


@contextlib.contextmanager
def emulated():
    with triton_launches(), cute_launches(forward, processors=2):
        yield


@pytest.fixture
def launches(device):
    torch.manual_seed(0)
    if device.type == "cpu" and not shutil.which("gcc"):
        pytest.skip("needs gcc")
    return contextlib.nullcontext if device.type == "cuda" else emulated


def faults(launches, values, **knobs):
    with launches():
        result = forward.sparse_attention(**values, **knobs)
    return failures(result, sparse_attention.attention(**values), sparse_attention.attention(**widened(values)))


@LAYOUTS
def test_the_kernel(device, launches, sizes, dtype):
    for layout in [sizes, ODD, TILE256] if device.type == "cuda" else [sizes]:
        values = sparse_attention.inputs(*layout, dtype, device)
        values["mask"][0, 0, -1] = False
        values |= {name: values[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qk"}
        assert not faults(launches, values)


@pytest.mark.parametrize("stages", [2, 3])
def test_neighbours_with_little_in_common(device, launches, stages):
    heads = 40 if device.type == "cuda" else 1  # so that blocks draw several tickets
    values = sparse_attention.inputs(1, [], 11, 10, 12, 64, heads, 64, BF16, device)
    values["mask"] = torch.rand(values["mask"].shape, device=device) < 0.3
    values["mask"][:, :, :2], values["mask"][:, :, 2] = False, True
    values["mask"][:, :, 5] = ~values["mask"][:, :, 4]
    values["sizes"][7] = 0
    values["k"][:, :, 20 * 64] *= 64  # far above the tops that most rows have by then
    assert not faults(launches, values, stages=stages)


@LAYOUTS
def test_the_layer(device, launches, sizes, dtype):
    for layout in [sizes, ODD, TILE256] if device.type == "cuda" else [sizes]:
        values = vsa.inputs(*layout, dtype, device, sparsity=0.6)
        values["gate"] = (10 * values["gate"]).mT.contiguous().mT
        with launches():
            result = layer.vsa(**values, language="cute")
        assert not failures(result, vsa.vsa(**values), vsa.vsa(**widened(values)))


def test_a_pair_loads_each_key_part_once(device, launches):
    mask, sizes = torch.rand(1, 3, 21, 21, device=device) < 0.5, torch.randint(0, 65, (21,), device=device).int()
    with launches():
        index = build_pairs(mask, sizes, 64)
    wanted = torch.cat([mask, mask[:, :, -1:]], 2).view(-1, 2, 21) * sizes
    for entries, (shared, own), members in zip(index.entries, index.counts.tolist(), wanted, strict=True):
        loads = entries[: 2 * (shared + 2 * own)].view(-1, 2).long()
        assert len(loads) == math.ceil(members.any(0).sum() / 2)
        for number, member in enumerate(members):
            visited = torch.cat([loads[:shared], loads[shared + number :: 2]]).flatten()
            seen = visited.new_zeros(22).index_add(0, visited & 0xFFFF, visited >> 16 + 8 * number & 0xFF)
            assert seen.tolist() == [*member.tolist(), 0]


@pytest.mark.parametrize("is_packed", [False, True])
def test_it_compiles_for_hopper_with_no_spill(is_packed):
    constants = [forward.choose(128), forward.ELEMENTS[BF16], is_packed]
    report = assemble(compiled(kernel.launch, constants, kernel.examples())[1])
    assert " 0 bytes spill stores" in report and "serialized" not in report and "ignored" not in report


def test_refusals():
    values = sparse_attention.inputs(*NARROW, BF16, CPU)
    with emulated(), pytest.raises(NotImplementedError, match="stages must be 2 or 3"):
        forward.sparse_attention(**values, stages=1)
    with pytest.raises(NotImplementedError, match="CUDA"):
        forward.sparse_attention(**values)
    with pytest.raises(ValueError, match="triton or cute"):
        layer.vsa(**vsa.inputs(*NARROW, BF16, CPU), language="cuda")


@pytest.mark.gpu
def test_past_two_to_the_31(hopper):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    functions = (lambda **x: layer.vsa(**x, language="cute"), lambda **x: forward.sparse_attention(**x)[0])
    for function, inputs in zip(functions, (vsa.inputs, sparse_attention.inputs), strict=True):
        one = inputs(*ODD, BF16, hopper)
        count = math.ceil(2**31 / one["q"].numel()) + 1
        many = {name: x.expand(count, *x.shape[1:]) if getattr(x, "ndim", 0) == 4 else x for name, x in one.items()}
        torch.testing.assert_close(function(**many)[-1], function(**one)[0], atol=0.01, rtol=0.01)
    torch.cuda.empty_cache()
