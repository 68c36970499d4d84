"""Which of a case's baselines are worth trying."""

from runner.execute.device import Device
from runner.execute.isolation import Outcome
from runner.execute.tasks import AHEAD
from runner.plan.case import Case
from runner.plan.trees import Tree


class Baselines:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._fatal: dict[tuple[int, str], str] = {}  # what became of a baseline, by group and name

    def usable(self, case: Case) -> tuple[list[Tree], list[str]]:
        """The baselines, and notes on those that a reader would otherwise miss."""
        usable, notes = [], []
        for node in case.config["baselines"]:
            if fate := self._fatal.get((case.group, node["name"])):
                notes.append(f"baseline {node['name']} {fate}")
            elif not (reason := self.device.obstacle(node, case)):
                usable.append(node)
            elif case.config["baseline"] != "auto":
                notes.append(f"baseline {node['name']} is unsupported: {reason}")
        return usable, notes

    def take_blame(self, case: Case, outcome: Outcome) -> bool:
        """Whether a baseline ended the case. If so, no case of its group tries that baseline again."""
        died = outcome.phase.removesuffix(AHEAD), outcome.kind, outcome.value
        phase, status, reason = outcome.value.get("failure", ("", "", "")) if outcome.kind == "result" else died
        for name in (node["name"] for node in case.config["baselines"]):
            if phase == f"baseline {name}" and (case.group, name) not in self._fatal:
                self._fatal[case.group, name] = f"ended in {status}: {reason}"
                return True
        return False
