"""Peers at their best settings, the reasons why a backend cannot run, and the extras. Packages are stood in for."""

import contextlib
import importlib
import os
import shutil
import subprocess
import sys
import tomllib
from types import ModuleType, SimpleNamespace

import pytest
import torch
from harness import ROOT
from packaging.requirements import Requirement
from test_planning import plan

from runner.execute import support
from runner.kernels.dsa_index import torch_schedules
from runner.kernels.fmha import sdpa
from runner.kernels.mamba3_mimo import upstream
from runner.kernels.vsa import compiled_steps
from runner.references import dsa_index, fmha, fp4_attention, mamba3_mimo, sparse_attention, vsa

CPU = torch.device("cpu")
H100 = {"device": "cuda", "sm": 90, "hip": None, "nvcc": "/usr/local/cuda/bin/nvcc"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kernel", "backend", "dtype", "facts", "words"),
    [
        ("dsa_index", "triton", "fp8", {"sm": 80}, "fp8 needs sm_89"),
        ("dsa_index", "compile", "fp8", {"sm": 86}, "fp8 needs sm_89"),
        ("fp8_linear", "cublas", "fp8", {"sm": 80}, "needs sm_89"),
        ("fmha", "cute", "bf16", {"hip": "7.1"}, "ROCm 7.1"),
        ("fmha", "cudnn", "bf16", {"hip": "7.1", "sm": 94}, "needs an NVIDIA GPU"),
        ("mamba3_mimo", "tilelang", "bf16", {"nvcc": None}, "TileLang compiles with nvcc"),
        ("mamba3_mimo", "mamba_ssm", "bf16", {"nvcc": None}, "TileLang compiles with nvcc"),
        ("swiglu", "flashinfer", "bf16", {"nvcc": None}, "FlashInfer compiles with nvcc"),
        ("fmha", "fa4", "bf16", {"sm": 120}, "this GPU is sm_120"),
    ],
)
def test_what_cannot_run_says_why(monkeypatch, kernel, backend, dtype, facts, words):
    monkeypatch.setattr(support, "_is_installed", lambda *_: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    node, eager = (plan(f"kernel={kernel}", f"backend={name}")[0].config["backend"] for name in (backend, "eager"))
    assert words in support.why_unsupported(node, dtype, H100 | facts)
    assert support.why_unsupported(node, dtype, H100) is None
    assert support.why_unsupported(eager, dtype, H100 | facts) is None


@pytest.fixture
def with_package(monkeypatch):
    """Import one of our adapters afresh, beside a stand-in for the package that it calls."""

    def load(adapter, package, **contents):
        monkeypatch.setitem(sys.modules, package, SimpleNamespace(**contents))
        spec = importlib.util.find_spec(f"runner.kernels.{adapter}")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def test_flashinfers_fp4_matmul_is_tuned_once_and_refuses_other_sizes(with_package):
    events = []

    @contextlib.contextmanager
    def autotune():
        events.append("tuning")
        yield
        events.append("tuned")

    calls = {"mm_fp4": lambda *_, **__: events.append("product"), "autotune": autotune}
    adapter = with_package("nvfp4.flashinfer_fp4", "flashinfer", SfLayout=None, nvfp4_quantize=None, **calls)

    def operands(n, k):
        return (torch.zeros(5, k // 2), torch.zeros(1), torch.zeros(n, k // 2), torch.zeros(1, 1), 1.0)

    adapter.linear(*operands(32, 64), engine="auto")(*operands(32, 64))
    assert events == ["tuning", "product", "tuned", "product"]
    for n, k in ((48, 64), (32, 48)):
        with pytest.raises(NotImplementedError, match="32 to divide K and N"):
            adapter.linear(*operands(n, k), engine="auto")


@pytest.mark.parametrize(("q_len", "token_major", "page_size"), [(5, True, None), (1, True, 16), (1, False, 48)])
def test_flashinfer_reads_a_batch_where_it_lies(with_package, q_len, token_major, page_size):
    """A copy would be timed as its work."""
    from runner.references import fmha

    values = fmha.inputs(3, 4, 2, q_len, 48, 64, torch.float32, "cpu", token_major=token_major)

    class Wrapper:
        def __init__(self, *_, **__):
            pass

        def plan(self, *offsets, **_):
            self.offsets = offsets

        def run(self, q, k, v=None):
            k, v = k if page_size else (k, v)
            assert (k.data_ptr(), v.data_ptr()) == (values["k"].data_ptr(), values["v"].data_ptr())
            if not page_size:
                offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), self.offsets, strict=False))
                return fmha.reference(*(x.transpose(0, 1)[None] for x in (q, k, v)), **offsets)["out"][0].transpose(
                    0, 1
                )
            starts, pages, last = self.offsets[:3]
            assert k.shape[2] == page_size
            cache = {"kv_lens": (starts.diff() - 1) * page_size + last, "page_table": pages.view(3, -1)}
            return fmha.reference(q[:, :, None], k, v, **cache)["out"][:, :, 0]

    wrappers = dict.fromkeys(["BatchPrefillWithRaggedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"], Wrapper)
    run = with_package("fmha.flashinfer_prefill", "flashinfer", **wrappers).attention(**values)
    torch.testing.assert_close(run(**values), fmha.reference(**values)["out"])


@pytest.mark.parametrize(("major", "head_dim", "copied"), [(10, 256, True), (10, 128, False), (9, 256, False)])
def test_fa4_gets_contiguous_inputs_where_it_ignores_strides(with_package, monkeypatch, major, head_dim, copied):
    def flash_attn_func(q, k, v, **_):
        return q, [x.is_contiguous() for x in (q, k, v)]

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    adapter = with_package("fmha.fa4", "flash_attn.cute", flash_attn_func=flash_attn_func, flash_attn_varlen_func=None)
    assert adapter.attention(*torch.zeros(3, 1, 2, 4, head_dim))[1] == [copied] * 3


def test_fastvideo_under_another_torch_is_unsupported(tmp_path, monkeypatch):
    from runner.kernels.sparse_attention import fastvideo

    (folder := tmp_path / "fastvideo_kernel" / "_C").mkdir(parents=True)
    (folder / "fastvideo_kernel_ops.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "modules", {name: x for name, x in sys.modules.items() if "fastvideo_k" not in name})
    with pytest.raises(NotImplementedError, match=r"does not load under torch .*undefined symbol"):
        fastvideo.prepare_layer(engine="sm90")


def test_mamba_ssm_is_built_once_for_fixed_sizes(monkeypatch):
    builds = []
    forward = SimpleNamespace(mamba_mimo_fwd=lambda *sizes, chunk_size: builds.append((*sizes, chunk_size)))
    monkeypatch.setattr(upstream, "_their_forward", lambda: forward)
    monkeypatch.setattr(
        upstream, "_their_function", lambda: lambda *x: forward.mamba_mimo_fwd(*"BSHG", 32, chunk_size=x[14])
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    values = mamba3_mimo.inputs(3, 20, 4, 2, 32, 32, 4, 2, CPU)
    for as_released in (False, False, True):
        upstream.mamba3_mimo(as_released=as_released, **values)
    upstream._for_fixed_sizes.cache_clear()
    assert builds == [(3, 20, 4, 2, 32, 8), (*"BSHG", 32, 8)]


def test_a_peer_tunes_again_after_compiling_ahead():
    triton = pytest.importorskip("triton")
    from runner.kernels.common.peers import forget_tuning

    module = ModuleType("theirs")
    module.kernel = tuner = object.__new__(triton.runtime.Autotuner)
    tuner.cache = {("shape",): "chosen on a busy GPU"}
    forget_tuning(module)
    assert tuner.cache == {}


def test_the_dsa_baseline_multiplies_16_bit_operands(monkeypatch):
    operands = []

    def bmm(a, b, out_dtype):  # a CPU has no such product
        operands.extend([a.dtype, b.dtype])
        return a.to(out_dtype) @ b.to(out_dtype)

    monkeypatch.setattr(torch, "bmm", bmm)
    values = dsa_index.inputs(2, 9, 13, 3, 16, torch.bfloat16, CPU, mode="bwd")
    leaves, upstream_gradient = [x.requires_grad_() for x in values.values()], torch.randn(2, 9, 13)
    found, true = torch_schedules.on_tensor_cores(*leaves), dsa_index.materialised(*leaves)
    torch.testing.assert_close(found, true)
    for ours, theirs in zip(*(torch.autograd.grad(x, leaves, upstream_gradient) for x in (found, true)), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert operands == [torch.bfloat16] * 2


def test_the_compiled_glue_is_the_same_layer(monkeypatch):
    monkeypatch.setattr(compiled_steps, "compile_afresh", lambda function: function)
    values = vsa.inputs(2, [70, 9], 5, 6, 7, 64, 2, 16, torch.float32, CPU, sparsity=0.5)
    layer = compiled_steps.around(lambda *x: sparse_attention.attention(*x)["out"])
    torch.testing.assert_close(layer(**values), vsa.vsa(**values))


@pytest.mark.parametrize("room", [2**14, 2**26])
def test_the_sparse_fp4_oracle_skips_only_blocks_that_add_nothing(monkeypatch, room):
    monkeypatch.setattr(fp4_attention, "SCORES_PER_PIECE", room)
    q, k, v = torch.randn(3, 1, 1, 512, 16)
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool)
    mask[0, 0, :4, 2:4] = mask[0, 0, 4:7, 4:6] = mask[0, 0, 6, 0] = True
    found = fp4_attention.attention(q, k, v, mask, torch.full((8,), 64))
    for rows, keys in ((slice(128, 256), slice(128, 256)), (slice(256, 384), slice(256, 384))):
        torch.testing.assert_close(
            found[:, :, rows], fp4_attention.attention(q[:, :, rows], k[:, :, keys], v[:, :, keys])
        )
    assert not found[:, :, 448:].any()


@pytest.mark.parametrize(("recipe", "deviation"), [("token_major", 1), ("deviation_4", 4), ("deviation_16", 16)])
def test_attentions_recipes(recipe, deviation):
    (case,) = plan("kernel=fmha", "backend=eager", f"recipe={recipe}")
    q, k, v = fmha.inputs(1, 2, 2, 128, 128, 64, torch.float32, CPU, **case.config["recipe"]["inputs"]).values()
    assert all(x.transpose(1, 2).is_contiguous() for x in (q, k, v))
    assert float((q @ k.mT / 8).std()) == pytest.approx(deviation, rel=0.05)


def test_no_extra_conflicts_with_the_pins_of_a_cuda_12_or_13_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = {"torch": ["2.11.0", "2.13.0"], "triton": ["3.6.0"], "cuda-bindings": ["12.9.4", "13.0.3"]}
    pins["nvidia-cuda-nvrtc"] = ["13.0.88"]
    wanted = [Requirement(line) for lines in project["optional-dependencies"].values() for line in lines]
    assert [(str(x), pin) for x in wanted for pin in pins.get(x.name, []) if pin not in x.specifier] == []
    assert Requirement(*project["optional-dependencies"]["gpu"]).extras == {"triton", "cuda", "cute", "tilelang"}


@pytest.mark.parametrize("has_driver", [False, True])
def test_the_run_script_installs_our_kernels_needs_beside_a_driver(tmp_path, has_driver):
    programs = {"scripts/setup": 'echo "$1"', ".venv/bin/python": "true", "bin/nvidia-smi": str(has_driver).lower()}
    for name, body in programs.items():
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    script = shutil.copy(ROOT / "scripts" / "run", tmp_path / "scripts")
    extras = subprocess.check_output(script, env={"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}, text=True)
    assert ("gpu" in extras.strip().split(",")) == (has_driver or os.path.exists("/proc/driver/nvidia/version"))


def test_the_unrolled_dsa_formula_is_the_same_and_bounds_its_compile_time():
    values = dsa_index.inputs(2, 9, 13, 9, 16, torch.float32, CPU, ranges="packed")
    torch.testing.assert_close(torch_schedules.unrolled(**values), dsa_index.materialised(**values))
    with pytest.raises(NotImplementedError, match="up to 8 heads"):
        torch_schedules.in_one_kernel(**values)


def test_the_sparse_oracles_gradients_ignore_padding_and_empty_rows():
    q, k, v = (torch.randn(1, 1, 6, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    mask, sizes = torch.tensor([[[[1, 0, 1], [0, 0, 0], [1, 1, 1]]]]).bool(), torch.tensor([1, 2, 2])
    assert torch.autograd.gradcheck(lambda *x: sparse_attention.attention(*x, mask, sizes)["out"], (q, k, v))


def test_sdpa_is_held_to_one_kernel_and_its_switches_are_put_back():
    q = torch.randn(1, 2, 4, 8)
    torch.testing.assert_close(sdpa.flash(q, q, q), fmha.attention(q, q, q)["out"])
    with pytest.raises(NotImplementedError, match="cudnn_attention refuses"):
        sdpa.cudnn(q, q, q)
    assert all(is_enabled() for is_enabled, _ in sdpa.SWITCHES.values())
