"""`inputs=`: a kernel whose shapes are the calls of a capture."""

from runner.errors import UsageError, suggestion
from runner.plan.catalog import Catalog
from runner.plan.kernel import Kernel
from runner.plan.overrides import spell
from runner.plan.trees import Tree
from runner.records.captured import Capture, check_values, main_dtype
from runner.records.provenance import digest


class ReplayedKernel(Kernel):
    def __init__(self, catalog: Catalog, name: str, capture: Capture, variant: Tree) -> None:
        """`variant` tells its cases from those of other captures in the same sweep."""
        super().__init__(catalog, name)
        self.capture, self.variant = capture, variant
        self.calls = {f"call{index + 1}": index for index in range(len(capture.calls))}
        self.words = [*self.words, f"inputs={spell(str(capture.folder))}"]

    def names(self, group: str) -> list[str]:
        return list(self.calls) if group == "shape" else super().names(group)

    def default_names(self, group: str) -> list[str]:
        if group == "dtype":
            return list(dict.fromkeys(map(self.own_dtype, self.calls)))
        return self.names(group) if group == "shape" else super().default_names(group)

    def own_dtype(self, shape: str) -> str:
        captured = main_dtype(self.capture.calls[self.calls[shape]])
        for name in self.names("dtype"):
            if captured in (name, str(self.node("dtype", name)["torch"]).removeprefix("torch.")):
                return name
        raise UsageError(
            f"{self.capture.folder}: {shape} is in {captured}, which {self.name} does not take; "
            f"cast it with dtype={self.names('dtype')[0]}"
        )

    def misfit(self, shape: str) -> str:
        return f"{self.capture.folder} has no shape '{shape}'; {suggestion(shape, self.calls)}"

    def _node(self, group: str, name: str) -> Tree:
        if group == "shape":
            check_values(self.capture, self.calls[name])
            return {}  # nothing in it can be overridden
        return super()._node(group, name)

    def settle(self, config: Tree, changed: Tree) -> tuple[Tree, Tree]:
        """Only the case itself can tell the call's dimensions and options, so it adds them to the record."""
        index = self.calls[config["shape"]["name"]]
        call = self.capture.calls[index]
        config["shape"] |= {"capture": str(self.capture.folder), "call": index, "digest": digest(call)}
        return {}, {"count": call["count"]}
