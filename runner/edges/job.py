"""A case of `python -m runner check`: its config in, the fields of its record out."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from runner.edges.attempt import SKIPPED, Finding, Request
from runner.edges.catalogue import Edge, edges_of
from runner.edges.changes import command, words
from runner.edges.shrinking import Shrinker
from runner.edges.workers import Workers
from runner.plan.trees import Tree

LEAST_SHRINKING_S = 5
MOST_NAMED = 4  # edges in one note


def check_case(
    config: Tree, size: float | None, stem: str, announce: Callable[[str], None], isolated: bool = True
) -> dict[str, Any]:
    """`size` is the bytes of the case's tensors, if they are known. A failure's error map is STEM.png."""
    edges, budget = edges_of(config, size), config["space"]["budget"]
    requests = [Request(edge.alternatives, number == 0, edge.is_declared) for number, edge in enumerate(edges)]
    found: dict[int, Finding] = {}
    deadline = time.monotonic() + budget

    def may_start() -> bool:
        is_hopeless = 0 in found and (found[0].is_failure or found[0].fields.get("phase") == "reference")
        return time.monotonic() < deadline and not is_hopeless

    with contextlib.closing(Workers(config, announce, isolated)) as workers:
        for number, finding in workers.run(requests, may_start):
            found[number] = finding
        named = [(_name(config, edges[n], found[n]), edges[n], found[n]) for n in sorted(found)]
        failures = [(name, finding) for name, _, finding in named if finding.is_failure]
        if failures:
            fields = _failed(workers, failures, stem, max(budget / 3, LEAST_SHRINKING_S))
        else:
            fields = _passed([finding for _, _, finding in named], len(edges) - len(found), budget)
    ran = [
        {"name": name, "status": x.status, "reason": x.reason, "command": command(config, x.changes)}
        for name, _, x in named
        if x.status != SKIPPED
    ]
    notes = [*fields.get("notes", []), *(_left_out(named) if fields["status"] != "unsupported" else [])]
    return fields | {"edges": ran, "notes": notes, "sources": workers.sources}


def _name(config: Tree, edge: Edge, finding: Finding) -> str:
    return edge.name or " ".join(words(config, finding.changes))


def _listed(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _passed(findings: list[Finding], unreached: int, budget: float) -> dict[str, Any]:
    """The figures are those of the case as it was given."""
    passes = [finding for finding in findings if finding.status == "pass"]
    if not passes:
        return findings[0].fields | {"status": "unsupported", "reason": findings[0].reason}
    fields = passes[0].fields
    if not unreached:
        return fields
    total = unreached + len(findings)
    note = f"weak: {unreached} of {total} edges were not reached in {budget:.0f} s; add budget=300 to give it longer"
    return fields | {"flags": list(dict.fromkeys([*fields["flags"], "weak"])), "notes": [*fields["notes"], note]}


def _failed(workers: Workers, failures: list[tuple[str, Finding]], stem: str, seconds: float) -> dict[str, Any]:
    """The first failure is shrunk, and then repeated in a new process, as its command will be."""
    config, (name, first) = workers.config, failures[0]
    smallest, notes = first, []
    if first.status in ("wrong", "error", "crash") and first.fields.get("phase") != "reference":
        shrinker = Shrinker(workers, first, seconds)
        for finding in (shrinker.run(), first):
            workers.close()
            request = Request([finding.changes], not first.changes, may_be_large=True, error_map=f"{stem}.png")
            ((_, smallest),) = workers.run([request], lambda: True)
            if smallest.is_failure:
                label = (
                    "the smallest case that fails"
                    if shrinker.is_complete
                    else "the smallest failing case found in time"
                )
                notes.append(f"{label}: {command(config, smallest.changes)}")
                break
        else:
            smallest = first
            notes.append("it passes there in a new process, so it fails now and then, or depends on earlier calls")
    elif first.changes:
        notes.append(f"to repeat it: {command(config, first.changes)}")
    if len(failures) > 1:
        notes.append(f"it also fails at: {_listed([other for other, _ in failures[1:]])}")
    fields = smallest.fields | {"status": smallest.status, "reason": f"edge {name}: {smallest.reason}"}
    return fields | {"phase": f"edge {name}", "notes": notes, "flags": []}


def _left_out(named: list[tuple[str, Edge, Finding]]) -> list[str]:
    """The edges that the backend refuses, by reason, and the named ones that the operator does not allow."""
    refused: dict[str | None, list[str]] = {}
    for name, _, finding in named:
        if finding.status == "unsupported":
            refused.setdefault(finding.reason, []).append(name)
    notes = [f"unsupported at {_listed(names)}: {reason}" for reason, names in refused.items()]
    skipped = [(name, edge, finding) for name, edge, finding in named if finding.status == SKIPPED]
    notes += [f"skipped the declared edge {name}: {x.reason}" for name, edge, x in skipped if edge.is_declared]
    others = [name for name, edge, _ in skipped if not edge.is_declared]
    if others := sorted(others, key=lambda name: name.startswith("shape.")):
        notes.append(f"skipped, as too large or as beyond what the operator allows: {_listed(others)}")
    return notes
