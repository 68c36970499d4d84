"""Installed, the runner works from any folder and beside Hugging Face's `kernels`."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
from harness import QUICK, ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
BOTH = "import kernels, runner.kernels.fmha.sdpa as ours; print(kernels.get_kernel.__module__, ours.__file__)"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="needs Hugging Face's kernels"),
]


@pytest.fixture
def source(tmp_path):
    litter = shutil.ignore_patterns(".*", "outputs", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter)


def python(cwd, site, *arguments):
    environ = os.environ | {"PYTHONPATH": str(site), "WANDB_MODE": "disabled"}
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=environ, text=True)


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed(source, tmp_path, how):
    if how == "wheel":  # by way of a source archive, as `build` does
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
        (package,) = source.glob("dist/*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    subprocess.run([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, package], check=True)
    shutil.rmtree(source)
    elsewhere.mkdir()

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"runner", "hydra_plugins"}
    theirs, ours = python(elsewhere, site, "-c", BOTH).split()
    assert theirs.startswith("kernels") and ours.startswith(str(site))
    assert "2 pass" in python(elsewhere, site, "-m", "runner", "kernel=fmha", "shape=tiny", "device=cpu", "-m", *QUICK)
    (results,) = elsewhere.glob("outputs/*")
    assert "report.html" in python(elsewhere, site, "-m", "runner", "report", results)


def test_a_checkout_does_not_hide_the_other_kernels():
    assert python(ROOT, "", "-c", BOTH).split()[1].startswith(str(ROOT))
