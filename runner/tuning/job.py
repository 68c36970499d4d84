"""A case of `python -m runner tune`: its config in, the fields of its winner and of every candidate out."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable

from runner.execute.ahead import compilers_that_fit
from runner.execute.support import is_interpreted
from runner.plan.trees import Tree
from runner.present.labels import word
from runner.present.outcome import TIE
from runner.tuning.crew import Crew, Unsolved
from runner.tuning.journal import Fields, Journal, Knobs, name_of
from runner.tuning.search import Search

FINALISTS = 4
NEAR_THE_BEST = 1.25  # a slower candidate is no finalist
FINALS_SHARE, FINALS_S = 0.3, 4  # of the budget; the less of the two is kept for them
DEFAULTS: Knobs = {}  # the candidate that changes no knob
Results = dict[str, tuple[Knobs, Fields]]  # by the candidate's name


def tune_case(config: Tree, size: float | None, stem: str, announce: Callable[[str], None], isolated: bool) -> Fields:
    """This process only coordinates, and never opens the device, so that it can fork the others."""
    space, started = config["space"], time.monotonic()
    deadline = started + space["budget"] - min(FINALS_SHARE * space["budget"], FINALS_S)
    journal, search = Journal(stem, config), Search(space["knobs"], config["seed"])
    results: Results = {}

    def learn(knobs: Knobs, fields: Fields) -> None:
        results[name_of(knobs)] = knobs, fields
        search.tell(knobs, fields)

    for entry in (entry for entry in journal.kept if entry["knobs"] in search):
        learn(entry["knobs"], entry["fields"])
    first = iter([DEFAULTS])
    compilers = 0 if is_interpreted(config["backend"]) else compilers_that_fit(space["workers"], space["facts"], size)
    with contextlib.closing(Crew(config, stem, compilers)) as crew:
        try:
            for knobs, fields in crew.screen(lambda: search.ask() if next(first, None) is None else DEFAULTS, deadline):
                learn(knobs, fields)
                journal.add(knobs, fields)
                best = f", the best at {crew.best_us:.4g} µs" if _passed(results) else ""
                announce(f"{len(_tried(results))} of {search.size} configs{best}")
            announce("finals")
            winner = _winner(crew, results) or _no_winner(results, space["budget"])
        except Unsolved as unsolved:
            winner = unsolved.fields

    if crew.stragglers:
        names = "; ".join(" ".join(word(*pair) for pair in knobs.items()) for knobs in crew.stragglers)
        winner |= {"notes": [*winner.get("notes", []), f"the budget ended while these seemed to hang: {names}"]}
    tried = _tried(results)
    sources = {path: then for _, fields in results.values() for path, then in fields.pop("sources", {}).items()}
    summary = {"space": space["knobs"], "size": search.size, "seconds": time.monotonic() - started, "key": space["key"]}
    summary["statuses"] = Counter(fields["status"] for _, fields in tried)
    # The defaults are the baseline of the winner's record, and need one of their own only if they are at fault.
    faults = [(knobs, x) for knobs, x in results.values() if not knobs and x["status"] not in ("pass", "unsupported")]
    return winner | {"tuning": summary, "candidates": [*faults, *tried], "sources": sources}


def _tried(results: Results) -> list[tuple[Knobs, Fields]]:
    return [(knobs, fields) for knobs, fields in results.values() if knobs]


def _passed(results: Results) -> list[tuple[Knobs, Fields]]:
    """The fastest first."""
    return sorted((x for x in _tried(results) if x[1]["status"] == "pass"), key=lambda x: x[1]["latency_us"])


def _winner(crew: Crew, results: Results) -> Fields | None:
    """The fastest when the finalists are timed again. Their new fields replace the old ones in `results`."""
    while passed := _passed(results)[:FINALISTS]:
        finalists = [knobs for knobs, x in passed if x["latency_us"] <= NEAR_THE_BEST * passed[0][1]["latency_us"]]
        usual = results.get(name_of(DEFAULTS), (DEFAULTS, {"status": "pass"}))[1]
        finalists += [DEFAULTS] * (usual["status"] == "pass")
        found = list(zip(finalists, crew.finals(finalists), strict=True))
        results |= {name_of(knobs): (knobs, fields) for knobs, fields in found}
        if standing := [(knobs, fields) for knobs, fields in found if knobs and fields["status"] == "pass"]:
            knobs, fields = min(standing, key=lambda x: x[1]["latency_us"])
            usual = results[name_of(DEFAULTS)][1]
            if usual["status"] != "pass":
                note = f"it has no gain to show, as its defaults are {usual['status']}: {usual['reason']}"
                return fields | {"winner": knobs, "notes": [*fields["notes"], note]}
            is_slower = fields["speedup"] < 1 / TIE and fields["speedup_high"] < 1
            return usual | {"winner": DEFAULTS} if is_slower else fields | {"winner": knobs}
    return None


def _no_winner(results: Results, budget: float) -> Fields:
    if not (tried := _tried(results)):
        reason = f"budget={budget:g} ended before one candidate was measured; give it more seconds"
        return {"status": "timeout", "reason": reason, "phase": "search"}
    _, worst = next((x for x in tried if x[1]["status"] != "unsupported"), tried[0])
    reason = f"none of the {len(tried)} configs that were tried passes; the first such: {worst['reason']}"
    return {"status": worst["status"], "reason": reason, "phase": "search"}
