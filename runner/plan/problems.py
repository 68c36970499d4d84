"""`problem=`: files in KernelBench's format, each of which stands in for a kernel's config."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.config import BackendConfig
from runner.errors import UsageError, suggestion
from runner.plan import schema
from runner.plan.catalog import Catalog
from runner.plan.impl import impl_backend, lacking
from runner.plan.kernel import Kernel
from runner.plan.overrides import spell
from runner.plan.problem_files import DEFINES, sizes_of
from runner.plan.trees import Tree, merge

SOLUTION, SHAPE = "ModelNew", "default"
BUDGET_S = 0.5  # problems come by the hundred, and docs/timing.md shows what this budget gives
WRITTEN: Tree = {
    "inputs": "get_inputs",
    "reference": "Model",
    "dtypes": ["fp32", "bf16", "fp16"],
    "backends": {"eager": {}, "compile": {}},
    "baselines": ["eager"],
}
BACKENDS: Tree = {
    "eager": {"_target_": "runner.measure.problems.eager"},
    "compile": {
        "_target_": "runner.measure.problems.compiled",
        "metrics": "runner.measure.problems.graph_breaks",
        "compile_ahead": True,
        "requires": ["torch._inductor.compile_fx"],
    },
}


class ProblemKernel(Kernel):
    def __init__(self, catalog: Catalog, name: str, path: Path) -> None:
        self.path = path
        super().__init__(catalog, name)
        self.words = [f"problem={spell(str(path))}"]

    def _read(self) -> tuple[str, Tree]:
        return str(self.path), WRITTEN | {"shapes": {SHAPE: self._sizes_with({})}}

    def _sizes_with(self, overrides: Tree) -> Tree:
        with contextlib.suppress(SyntaxError, ValueError, OSError):  # in a folder, its own cases will say so
            return sizes_of(self.path, overrides)
        return {}

    def names(self, group: str) -> list[str]:
        return [SHAPE] if group == "shape" else super().names(group)

    def misfit(self, shape: str) -> str:
        example = next(iter(self.example_dims), "NAME")
        return f"a problem has no shape '{shape}'; set one of its sizes, as in shape.{example}=16"

    def _node(self, group: str, name: str) -> Tree:
        if group == "backend":
            return schema.defaults(BackendConfig) | BACKENDS[name]
        return dict(self.example_dims) if group == "shape" else super()._node(group, name)

    def impl(self, spec: str) -> Tree:
        """In a folder of solutions, one that is broken or missing costs only its own problem."""
        source, name = _split(spec)
        if not (folder := Path(source).expanduser().resolve()).is_dir():
            return impl_backend(f"{source}:{name}")
        files = [folder / f"{self.name}.py", folder / self.path.name]
        found = next(filter(Path.is_file, files), None)
        node = schema.defaults(BackendConfig) | {"_target_": f"{found or files[0]}:{name}"}
        return node if found else node | {"missing": f"there is no solution {files[0]}"}

    def usual(self, settings: Tree) -> Tree:
        return merge(settings, {"sampling": {"budget_s": BUDGET_S}})

    def settle(self, config: Tree, changed: Tree) -> tuple[Tree, Tree]:
        super().settle(config, changed)
        typed = {name: config["shape"][name] for name in changed}
        dims = self._sizes_with(typed) if typed else self.example_dims
        config["shape"] |= dims
        config["kernel"] |= {"problem": str(self.path), "sizes": typed}
        if config["backend"]["name"] not in BACKENDS:  # a solution may have a copy of any size, a derived one too
            config["backend"]["sizes"] = {name: n for name, n in dims.items() if n != self.example_dims.get(name)}
        return {"problem": str(self.path)}, {"dims": dims}


def _split(spec: str) -> tuple[str, str]:
    """A solution's file, module or folder, and the name of its class."""
    source, _, name = spec.rpartition(":")
    if source and re.fullmatch(r"[\w.]+", name):
        return source, name
    if not spec.endswith(".py") and not Path(spec).expanduser().is_dir():
        raise UsageError(f"impl={spec}: expected FILE.py, a folder of them, or FILE:NAME")
    return spec, SOLUTION


def problem_kernels(catalog: Catalog, specs: Sequence[str], impls: Sequence[str]) -> list[Kernel]:
    """A file that is named has to be a problem. In a folder, a broken one is left to fail by itself."""
    solutions = [folder for spec in impls if (folder := Path(_split(spec)[0]).expanduser().resolve()).is_dir()]
    kernels: list[ProblemKernel] = []
    for path in (Path(spec).expanduser().resolve() for spec in specs):
        if path.is_dir():
            if not (files := list(_problems_in(catalog, path, solutions))):
                raise UsageError(f"problem: {path} holds no Python file that defines {', '.join(DEFINES)}")
            kernels += [ProblemKernel(catalog, str(file.relative_to(path))[:-3], file) for file in files]
        elif not path.is_file() or path.suffix != ".py":
            neighbours = sorted(other.name for other in path.parent.glob("*.py"))
            raise UsageError(f"problem: no Python file or folder {path}; {suggestion(path.name, neighbours)}")
        elif missing := lacking(path, DEFINES):
            raise UsageError(f"{path} has no {missing[0]}; a problem file defines {', '.join(DEFINES)}")
        else:
            kernels.append(ProblemKernel(catalog, path.stem, path))
    for spec in impls:
        if all("missing" in kernel.impl(spec) for kernel in kernels):
            raise UsageError(f"impl: no file in {_split(spec)[0]} has a problem's name, such as {kernels[0].path.name}")
    return list(kernels)


def _problems_in(catalog: Catalog, folder: Path, solutions: Sequence[Path]) -> Iterator[Path]:
    def in_numeric_order(file: Path) -> list[str | int]:
        return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(file)))]

    for file in sorted(folder.rglob("*.py"), key=in_numeric_order):
        is_hidden = any(part.startswith(("_", ".")) for part in file.relative_to(folder).parts)
        if is_hidden or any(file.is_relative_to(other) and folder in other.parents for other in solutions):
            continue
        with contextlib.suppress(UsageError):
            if len(lacking(file, DEFINES)) == len(DEFINES):
                catalog.notices.append(f"{file} is left out: it has no Model")
                continue
        yield file
