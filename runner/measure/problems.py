"""A file in KernelBench's format as an operator: `Model` is the reference, and `get_inputs` draws its arguments."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from runner.measure import targets
from runner.measure.arguments import Given
from runner.measure.calls import Adapted
from runner.measure.modules import Model
from runner.measure.spec import MeasurementError
from runner.measure.state import PARAMETER, MismatchedWeights, state_of
from runner.plan.problem_files import DEFINES
from runner.plan.trees import Tree


class Problem:
    def __init__(self, config: Tree, device: torch.device, dims: Tree | None = None) -> None:
        kernel = config["kernel"]
        sizes = kernel["sizes"] | {name: size for name, size in (dims or {}).items() if size != config["shape"][name]}
        self.device, self.seed = device, config["seed"]
        self.dtype = targets.torch_dtype(config["dtype"]["torch"])
        self.file = targets.load_file(kernel["problem"], sizes)
        for name in DEFINES:
            if not hasattr(self.file, name):
                raise MeasurementError(f"{kernel['problem']} has no {name}")
        reference = self.build(self.file.Model)
        if not isinstance(reference, nn.Module):
            raise MeasurementError(f"{kernel['problem']}: Model must be a torch.nn.Module")
        given = Given(reference, (), {}, self._inputs)
        self.model = Model(reference, reference, given.signature, device, reveal=True)
        overwritten = self.model.overwritten(given.example)
        self.model.scratch += overwritten  # a solution may do as the reference does, but need not
        self.operator = self.model.operator(
            given.draw,
            given.dtype if given.dtype.is_floating_point else self.dtype,
            wrap=functools.cache(self._adapt),
            tolerance=kernel["tolerance"],
            precision=targets.torch_dtype(kernel["precision"]),
            check=targets.load(kernel["check"]) if kernel["check"] else None,
        )

    def remarks(self, status: str) -> list[str]:
        """Notes for a record of this status."""
        own = str(self.operator.dtype).removeprefix("torch.")
        return self.model.remarks(status) + [f"the file draws its inputs in {own}"] * (
            self.operator.dtype != self.dtype
        )

    def build(self, kind: Callable[..., nn.Module]) -> nn.Module:
        """Each class starts from the same seed, so that a solution may derive tensors from its first weights."""
        with self.device:
            torch.manual_seed(self.seed)
            arguments = self.file.get_init_inputs()
            torch.manual_seed(self.seed)
            module = kind(*self._cast(list(arguments)))
        if isinstance(module, nn.Module) and self.dtype != torch.float32:
            for held in state_of(module).values():
                held.tensor.data = self._cast(held.tensor.data)
        return module

    def _inputs(self) -> list[Any]:
        with self.device:
            made = self.file.get_inputs()
        return self._cast(list(made) if isinstance(made, tuple | list) else [made])

    def _cast(self, values: Any) -> Any:
        """The files make float32 tensors, and those take the case's dtype."""
        return pytree.tree_map_only(Tensor, lambda x: x.to(self.dtype) if x.dtype == torch.float32 else x, values)

    def _adapt(self, loaded: Any) -> Adapted:
        if loaded in (eager, compiled):
            return self.model.adapt(loaded(self))
        file = getattr(inspect.getmodule(loaded), "__file__", None)
        who = f"{Path(file).name}: " if file else ""
        who += getattr(loaded, "__name__", type(loaded).__name__)
        solution = self.build(cast(Any, loaded)) if inspect.isclass(loaded) else loaded
        if not isinstance(solution, nn.Module) and any(held.kind == PARAMETER for held in self.model.state.values()):
            raise MismatchedWeights(f"{who} cannot take the reference's weights, since it is no torch.nn.Module")
        return self.model.adapt(solution, who)


def eager(problem: Problem) -> nn.Module:
    """The backend that runs `Model` as it is written."""
    return problem.build(problem.file.Model)


def compiled(problem: Problem) -> Any:
    """The backend that compiles `Model`. It draws eager's random numbers, so that dropout can be checked."""
    return torch.compile(eager(problem), dynamic=False, options={"fallback_random": True})


def graph_breaks() -> dict[str, float]:
    """The `metrics` of that backend. What `torch.compile` cannot trace runs eagerly, and the record should say so."""
    counters = torch._dynamo.utils.counters
    return {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
