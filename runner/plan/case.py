"""A case: one resolved config, which one process measures, giving one record."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from runner.plan.trees import Tree


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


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
