"""How long 100 small problem files take to check and time. docs/problems.md quotes the output.

Usage: python benchmarks/many_problems.py OUT [--compile] [OVERRIDE…]

It writes 100 problems, ten kinds at ten sizes, and a right solution for each. It then measures the solutions against
eager PyTorch, or with --compile the problems' own two backends, eager and torch.compile, with an empty compile cache.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

# A layer, what the forward returns, and the input's shape.
KINDS = {
    "relu": ("nn.Identity()", "x.relu()", "64, width"),
    "softmax": ("nn.Identity()", "x.softmax(-1)", "64, width"),
    "cumsum": ("nn.Identity()", "x.cumsum(-1)", "64, width"),
    "mean_square": ("nn.Identity()", "x.square().mean()", "64, width"),
    "gram": ("nn.Identity()", "x @ x.T", "64, width"),
    "linear_gelu": ("nn.Linear(width, 128)", "nn.functional.gelu(self.layer(x))", "64, width"),
    "layer_norm": ("nn.LayerNorm(width)", "self.layer(x) + x", "64, width"),
    "conv_pool": ("nn.Conv2d(3, 8, 3)", "nn.functional.max_pool2d(self.layer(x), 2)", "2, 3, 16, width"),
    "batch_norm": ("nn.BatchNorm1d(width)", "self.layer(x).tanh()", "64, width"),
    "attention": ("nn.MultiheadAttention(width, 4)", "self.layer(x, x, x)[0]", "16, 2, width"),
}
MODEL = """import torch
from torch import nn


class {name}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = {layer}

    def forward(self, x):
        return {result}
"""
INPUTS = """

width = {width}


def get_inputs():
    return [torch.randn({shape})]


def get_init_inputs():
    return [width]
"""


def write_files(problems: Path, solutions: Path) -> None:
    for folder in (problems, solutions):
        folder.mkdir(parents=True)
    for kind, (layer, result, shape) in KINDS.items():
        for width in range(32, 192, 16):
            problem = MODEL.format(name="Model", layer=layer, result=result) + INPUTS.format(width=width, shape=shape)
            (problems / f"{kind}_{width}.py").write_text(problem)
            (solutions / f"{kind}_{width}.py").write_text(MODEL.format(name="ModelNew", layer=layer, result=result))


def main(out: Path, words: list[str]) -> int:
    write_files(out / "problems", out / "solutions")
    overrides = [word for word in words if word != "--compile"]
    overrides += [f"impl={out / 'solutions'}"] * ("--compile" not in words)
    command = [sys.executable, "-m", "runner", f"problem={out / 'problems'}", f"out={out / 'results'}", *overrides]
    started = time.perf_counter()
    finished = subprocess.run(command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(out / "inductor")})
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{time.perf_counter() - started:.0f} s elapsed, and {used.ru_utime + used.ru_stime:.0f} s of CPU time")
    return finished.returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or Path(sys.argv[1]).exists():
        sys.exit(f"{__doc__}\nOUT must be a new folder.")
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
