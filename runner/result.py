"""What `benchmark` returns: records that print as the table, and that can be stored as a sweep's are."""

import contextlib
import functools
import html
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from runner.measure.device import describe
from runner.measure.spec import Conditions
from runner.present.scores import score_lines
from runner.present.table import as_html_table, as_text
from runner.records import provenance
from runner.records.folder import Folder, read_manifest, read_records
from runner.records.rates import rates
from runner.records.schema import Record, new_record
from runner.timing.ceilings import measure_ceilings


class Result(dict[str, Any]):
    """One record. It is a dict in every way but how it prints; `dict(result)` prints every field."""

    def __repr__(self) -> str:
        return as_text([self])

    def _repr_html_(self) -> str:
        return as_html_table([self])


class Results(list[Result]):
    """A list of records that prints as one table."""

    def __repr__(self) -> str:
        return "\n".join([as_text(self), *score_lines(self)]) if self else "[]"

    def _repr_html_(self) -> str:
        return as_html_table(self) + "".join(f"<p>{html.escape(line)}</p>" for line in score_lines(self))


@functools.cache
def _ceilings(device: torch.device, dtype: str) -> dict[str, Any]:
    """Measured once a process. They only put the rates in context, so a full device goes without."""
    try:
        return measure_ceilings(device, [dtype])
    except torch.OutOfMemoryError:
        return {}


def result_of(head: Record, fields: Record, conditions: Conditions, cost: dict[str, float]) -> Result:
    """A trial's fields as a whole record, with its rates and its environment."""
    latency_us = fields.get("latency_us")
    ceilings = _ceilings(conditions.device, head["dtype"]) if latency_us else {}
    env = describe(conditions.device) | ceilings | fields["env"]
    env |= {"timer": conditions.timer, "versions": provenance.notable_versions()}
    return Result(new_record(head, fields, rates(cost, latency_us, ceilings, head["dtype"]), {"env": env}))


@contextlib.contextmanager
def opened(out: str | os.PathLike[str]) -> Iterator[Folder]:
    """The folder, new or with results in it, locked for writing."""
    path = Path(out).expanduser()
    settings = {"wandb": {"mode": "auto", "project": None, "entity": None}, "show": []} | read_manifest(path)
    with contextlib.closing(Folder.for_sweep(settings | {"out": str(path), "resume": True})) as folder:
        yield folder


def store(folder: Folder, records: Sequence[Record]) -> None:
    """Add the records. Earlier ones of the same cases are set aside, as in a resumed sweep."""
    if repeated := {record["id"] for record in records} & {record["id"] for record in read_records(folder.path)}:
        folder.supersede(repeated)
    commit = provenance.commit()
    for record in records:
        record.update(sweep=folder.sweep, env=record["env"] | commit)
        folder.append(record)
