"""What a child can be asked to do. These are the parent's only ways to reach torch."""

import pkgutil
from collections.abc import Callable
from typing import Any

from runner.plan.trees import Tree

# A child calls it with each phase as that begins. The result is the parent's answer.
Announce = Callable[[str], Any]

OPENING = "start"  # the phase in which a child opens the device, and so cannot be counted as on it or off it
AHEAD = " ahead"  # ends the name of a phase before the case's turn
WAITING = "waiting"  # compiled ahead, and ready for its turn
TASKS = {
    "probe": "runner.measure.device:probe",
    "preflight": "runner.measure.preflight:check_operators",
    "case": "runner.measure.job:run_case",
    "ahead": "runner.measure.ahead:compile_then_run",
}


def perform(task: str, arguments: dict[str, Any], announce: Announce) -> Any:
    extra = {"announce": announce} if task in ("case", "ahead") else {}
    return pkgutil.resolve_name(TASKS[task])(**arguments, **extra)


def slow_imports(config: Tree | None) -> list[str]:
    """Parts of torch that take seconds, and that the fork server should import once for all such cases."""
    if config is None:
        return []
    names = [node["name"] for node in (config["backend"], *config["baselines"])]
    wanted = {
        "torch.fx.experimental.symbolic_shapes": config["mode"] != "fwd",  # autograd's first use
        "torch._inductor.compile_fx": bool(config["kernel"].get("problem")) and "compile" in names,
    }
    return [name for name in wanted if wanted[name]]
