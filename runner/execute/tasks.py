"""What a child can be asked to do. These are the parent's only ways to reach torch."""

from collections.abc import Callable
from typing import Any


def perform(task: str, arguments: dict[str, Any], announce: Callable[[str], None]) -> Any:
    from runner.measure.device import probe
    from runner.measure.job import measure_case
    from runner.measure.preflight import check_operators

    if task == "case":
        return measure_case(**arguments, announce=announce)
    return probe(**arguments) if task == "probe" else check_operators(**arguments)
