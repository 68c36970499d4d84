"""A case: one resolved config, which one process measures, giving one record."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.plan.trees import Tree


def slug(*parts: str) -> str:
    """A name that is safe for a file and for a W&B id."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", "-".join(part.rpartition("/")[2] for part in parts))[:80]


@dataclass(frozen=True)
class Case:
    id: str
    group: int  # cases of one group differ only in their backend, and run on one device
    config: Tree
    head: Tree  # the fields of the record that say which case it is
    size: float | None = None  # bytes of its inputs and outputs, once the operator has been asked
    overrides: list[str] = field(default_factory=list)  # those that give this case alone
    number: int = 0  # its place in the sweep, which is hydra.job.num


def in_groups(cases: Sequence[Case]) -> list[list[Case]]:
    return [list(group) for _, group in itertools.groupby(cases, lambda case: case.group)]
