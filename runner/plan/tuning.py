"""What the planner does for `tune` and for `tuned=DIR`: a backend's space of knobs, and the winners of a case."""

import dataclasses
import math
from pathlib import Path

from runner.errors import UsageError
from runner.plan.case import Case
from runner.plan.edits import Choice
from runner.plan.trees import Tree
from runner.plan.yaml_files import read_yaml
from runner.records.validation import mismatch
from runner.records.winners import KEYS, WINNERS, key_of

SMALL_SPACE = 32  # configs. So many are searched whole, in order
TUNE_SECONDS = 60  # for a larger space


def size_of(knobs: dict[str, list]) -> int:
    return math.prod(map(len, knobs.values()))


def knobs_to_search(backend: Tree, choice: Choice) -> dict[str, list]:
    """The swept knobs, or else those of the backend's `space` that the command has not fixed."""
    if choice.swept:
        return choice.swept
    for name, values in backend["space"].items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"the space of the knob {name} must be a list of its values, not {values!r}")
    return {name: values for name, values in backend["space"].items() if f"backend.knobs.{name}" not in choice.values}


def tuning_settings(settings: Tree, knobs: dict[str, list], workers: int | str) -> Tree:
    """The case's time limit lies beyond its budget. The search finds the baseline itself: the backend's defaults."""
    if settings["timer"] == "none":
        raise UsageError("tune minimises the latency, so it cannot have timer=none")
    budget = settings["budget"] or (settings["timeout"] if size_of(knobs) <= SMALL_SPACE else TUNE_SECONDS)
    space = {"knobs": knobs, "budget": budget, "timeout": settings["timeout"], "workers": workers}
    return settings | {"task": "tune", "baselines": [], "space": space, "timeout": budget + 2 * settings["timeout"]}


def _read_winners(folder: str) -> list[Tree]:
    path = Path(folder).expanduser()
    path = path / WINNERS if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"tuned={folder}: no {WINNERS} there; `python -m runner tune … out=DIR` writes one")
    entries = read_yaml(path).get("winners")
    if problem := mismatch(entries, [dict.fromkeys(KEYS, str) | {"knobs": {}}], "winners"):
        raise UsageError(f"{path}: {problem}")
    if missing := [key for entry in entries or () for key in (*KEYS, "knobs") if entry.get(key) is None]:
        raise UsageError(f"{path}: a winner has no {missing[0]}")
    return list(entries or ())


def with_winners(cases: list[Case]) -> list[Case]:
    """A case of a tuned backend gets `winners`: for each device that was tuned, its knobs there, or None.

    Which of them applies is known only where the case runs.
    """
    folders = {folder: _read_winners(folder) for folder in {case.config["tuned"] for case in cases} - {None}}
    found = [_with_winners(case, folders[case.config["tuned"]]) if case.config["tuned"] else case for case in cases]
    for folder, entries in folders.items():
        if not any(case.config["tuned"] == folder and "winners" in case.config for case in found):
            tuned = ", ".join(dict.fromkeys(f"{entry['kernel']} {entry['backend']}" for entry in entries))
            raise UsageError(f"tuned={folder} has no winner for any backend of this sweep; it has {tuned or 'none'}")
    return found


def _with_winners(case: Case, entries: list[Tree]) -> Case:
    key = key_of(case.head)
    entries = [entry for entry in entries if all(entry[name] == key[name] for name in ("kernel", "backend"))]
    winners = dict.fromkeys(entry["device"] for entry in entries)
    for entry in (entry for entry in entries if key.items() <= entry.items()):
        typed = case.head["variant"]
        winners[entry["device"]] = {
            name: x for name, x in entry["knobs"].items() if f"backend.knobs.{name}" not in typed
        }
    return dataclasses.replace(case, config=case.config | {"winners": winners}) if winners else case
