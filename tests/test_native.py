"""`impl=FILE.cu:FUNCTION`. Without a GPU, a C++ file takes the same path."""

import subprocess
import time

import pytest
from harness import ROOT
from in_process import measured, planned
from torch.utils import cpp_extension

from runner.errors import UsageError
from runner.measure import extensions
from runner.measure.preflight import check_operators
from runner.plan.native import parameters_of
from runner.records import provenance

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "swiglu.cu"
SOURCE = """
#include <ATen/core/Tensor.h>
#include "halves.h"

// at::Tensor swiglu(int decoy) {
at::Tensor swiglu(const at::Tensor& x, double gain = 1) {
  const auto parts = x.chunk(HALVES, -1);
  return parts[0].mul(parts[1]).mul(parts[1].sigmoid()).mul(gain);
}
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(extensions, "OPTIMISE", "-O0")  # which compiles sooner
    monkeypatch.setattr(provenance, "_dependencies", {})
    (tmp_path / "mine.cpp").write_text(SOURCE)
    (tmp_path / "halves.h").write_text("#define HALVES 2\n")


def test_a_file_is_built_once_takes_knobs_and_its_headers_are_watched(tmp_path):
    overrides = "kernel=swiglu", "shape=tiny", "dtype=fp32", "impl=mine.cpp:swiglu"
    right, wrong = measured(tmp_path, *overrides, "+backend.gain=1,2")
    assert (right["status"], wrong["status"]) == ("pass", "wrong"), right["reason"]
    (library,) = tmp_path.rglob("*.so")
    built = library.stat().st_mtime_ns
    library.with_name("lock").touch()  # as a killed build leaves it
    extensions.build.cache_clear()
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # as in another process
    assert measured(tmp_path, *overrides)[0]["status"] == "pass" and library.stat().st_mtime_ns == built
    watched = provenance.loaded_sources(time.time())
    assert all(watched[str(tmp_path / name)] == provenance.file_digest(name) for name in ("mine.cpp", "halves.h"))

    before = extensions.binding(tmp_path / "mine.cpp", "swiglu")
    (tmp_path / "halves.h").write_text("#define HALVES 3\n")
    assert extensions.binding(tmp_path / "mine.cpp", "swiglu") != before


def test_a_compile_error_has_its_file_and_line(tmp_path):
    (tmp_path / "bad.cpp").write_text('int f() { return 1; }\n\n#include "absent.h"\n')
    (record,) = measured(tmp_path, "kernel=swiglu", "shape=tiny", "impl=bad.cpp:f")
    assert record["status"] == "error" and f"{tmp_path}/bad.cpp:3: error: absent.h" in record["reason"]


def test_nvccs_errors_are_read_too(tmp_path):
    source = tmp_path / "bad.cu"
    source.write_text("__global__ void f(float* x) {\n  x[0] = y;\n}\n")
    try:
        output = subprocess.run(["nvcc", "-ptx", source], capture_output=True, text=True).stderr
    except FileNotFoundError:
        pytest.skip("needs nvcc")
    assert extensions.first_error(output, source, tmp_path) == f'{source}:2: error: identifier "y" is undefined'


def test_parameters_are_found_for_keywords():
    text = (
        "std::tuple<Tensor, Tensor>\nf(Tensor &q, std::array<int, 2> tile,\n  std::optional<Tensor> b = std::nullopt) {"
    )
    assert parameters_of(text, "f") == [("q", ""), ("tile", ""), ("b", "std::nullopt")]
    assert parameters_of("Tensor f(Tensor, int) {", "f") is None


def test_a_missing_function_or_compiler_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"swiglu.cu has no 'swigle'; did you mean swiglu"):
        planned("kernel=swiglu", f"impl={EXAMPLE}:swigle")
    (case,) = planned("kernel=swiglu", "shape=tiny", f"impl={EXAMPLE}:swiglu")
    assert case.config["backend"]["devices"] == ["cuda"]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(UsageError, match=r"swiglu.cu: building it needs nvcc"):
        check_operators([case.config], [case.head["impl"]])


@pytest.mark.gpu
def test_the_cuda_example(tmp_path):
    records = measured(
        tmp_path, "kernel=swiglu", "shape=tiny", "dtype=bf16,fp32", f"impl={EXAMPLE}:swiglu", device="cuda"
    )
    assert [record["status"] for record in records] == ["pass", "pass"], records[0]["reason"]
