import contextlib

import pytest
import torch
from attention_cases import failures, widened
from harness import QUICK, run
from hopper import compiling_for_hopper, interpret
from test_planning import plan

pytest.importorskip("triton")
import h3_cases as cases
from h3_cases import BF16, FUSIONS, modulate, nvfp4, qknorm_rope, swiglu

pytestmark = pytest.mark.slow


def test_interpreted():
    assert "all right" in interpret("h3_cases.py")


def test_they_compile_for_hopper_with_wide_loads():
    with compiling_for_hopper() as compiled:
        for ours, _, make, sizes, _ in FUSIONS.values():
            ours(**make(*sizes, BF16, "cpu"))
        codes, scales = cases.triton_quantize.quantize(torch.zeros(128, 5376, dtype=BF16), torch.ones(1))
        assert all("ld.global.b16" not in kernel.asm["ptx"] and ".v4.b32" in kernel.asm["ptx"] for kernel in compiled)
        cases.triton_linear.decode(codes, scales)
    assert len(compiled) == 8  # one launch for each


@pytest.mark.parametrize("name", FUSIONS)
def test_a_mismatched_shape_is_refused(name):
    ours, _, make, sizes, _ = FUSIONS[name]
    values = make(*sizes, BF16, "cpu")
    with pytest.raises(ValueError, match="expected"):
        ours(**values | {"x": values["x"][..., :-1]})


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSIONS)
@pytest.mark.parametrize("variant", cases.VARIANTS, ids=lambda variant: f"{variant[0]}-{variant[2]}")
def test_fusions_on_a_gpu(gpu, name, variant):
    peak, outputs = cases.check_fusion(name, variant, gpu)
    assert peak == outputs


@pytest.mark.gpu
@pytest.mark.parametrize("check", [cases.check_bad_index, cases.check_quantize, cases.check_linear])
def test_on_a_gpu(gpu, check):
    check(gpu)


@pytest.mark.gpu
def test_past_two_to_the_31(gpu):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB")
    rows, last = 2**19 + 128, slice(-128, None)
    x = torch.randn(1, rows, 4096, dtype=BF16, device=gpu)
    close = {"atol": 0.1, "rtol": 0.03}
    torch.testing.assert_close(cases.triton_swiglu.swiglu(x)[:, last], swiglu.swiglu(x[:, last]), **close)
    _, _, *tables = modulate.norm_inputs(1, 1, 4096, 3, BF16, gpu).values()
    index = torch.randint(3, (rows,), device=gpu)
    expected = modulate.rmsnorm_modulate(x[:, last], index[last], *tables)
    torch.testing.assert_close(cases.triton_rows.rmsnorm_modulate(x, index, *tables)[:, last], expected, **close)
    heads, weight, angles = x.view(1, rows, 32, 128), x[0, 0, :128], x[0, :, :96] / 4
    expected = qknorm_rope.qknorm_rope(heads[:, last], weight, angles[last], angles[last])
    torch.testing.assert_close(cases.triton_rope.qknorm_rope(heads, weight, angles, angles)[:, last], expected, **close)
    g = torch.ones(1, device=gpu)
    expected = nvfp4.decode(*nvfp4.quantize(x[0, last], g).values(), BF16)
    assert torch.equal(cases.triton_linear.decode(*cases.triton_quantize.quantize(x[0], g))[last], expected)
    del x, heads, weight
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_flashinfers_quantiser_forced_onto_hopper_is_wrong(hopper, tmp_path):
    pytest.importorskip("flashinfer")
    done = run(
        tmp_path, "kernel=nvfp4_quantize", "shape=tiny", "backend=flashinfer", "backend.min_sm=100,90", "-m", *QUICK
    )
    assert [record["status"] for record in done.records] == ["unsupported", "wrong"]


@pytest.mark.parametrize("block_h", [1, 8])
def test_rope_takes_its_heads_for_each_pass_as_a_knob(device, block_h):
    kernel = pytest.importorskip("runner.kernels.qknorm_rope.triton_rope")
    from emulator.launchers import triton_launches

    (case,) = plan("kernel=qknorm_rope", "shape=tiny", "shape.tokens=3", "backend=triton", f"backend.block_h={block_h}")
    values = qknorm_rope.inputs(**case.head["dims"], dtype=torch.bfloat16, device=device)
    with contextlib.nullcontext() if device.type == "cuda" else triton_launches():
        out = kernel.qknorm_rope(**values, **case.head["knobs"], warps=1)
    assert not failures(out, qknorm_rope.qknorm_rope(**values), qknorm_rope.qknorm_rope(**widened(values)))


def test_the_ptx_of_the_quantiser_and_the_norms_is_right_and_prefetches_in_bounds(device):
    from emulator.launchers import triton_launches

    values = modulate.chain_inputs(2, 5, 256, 3, BF16, device)
    with contextlib.nullcontext() if device.type == "cuda" else triton_launches():
        cases.check_quantize(device, rows=30, ahead_kib=1)
        found = cases.triton_rows.chain(**values, ahead_kib=2)
    assert not failures(found, modulate.chain(**values), modulate.chain(**widened(values)))
