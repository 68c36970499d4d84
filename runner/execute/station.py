"""One device, turning cases into records one at a time."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.errors import RunError
from runner.execute.isolation import Isolation, Outcome
from runner.execute.resume import fingerprint
from runner.execute.support import choose_timer, is_interpreted, why_unsupported
from runner.plan.case import Case, digest
from runner.plan.trees import Tree
from runner.records import provenance
from runner.records.rates import rates
from runner.records.schema import Record, new_record

PROBE_TIMEOUT = 300
HARDWARE = ("device", "gpu", "driver", "cpu", "threads", "python", "torch")


def probe(isolation: Isolation, device: str, dtypes: Sequence[str] = ()) -> Tree:
    outcome = isolation.run("probe", {"name": device, "dtypes": list(dtypes)}, PROBE_TIMEOUT)
    if outcome.kind != "result":
        raise RunError(f"cannot use the device: {outcome.value}")
    return outcome.value


class Station:
    def __init__(self, isolation: Isolation, cases: Sequence[Case]) -> None:
        """Looks at the devices that the cases ask for, and measures their ceilings."""
        self.isolation = isolation
        dtypes = sorted({case.config["dtype"]["torch"] for case in cases if case.config["timer"] != "none"})
        self.facts = {name: probe(isolation, name, dtypes) for name in {case.config["device"] for case in cases}}
        for case in cases:
            self._timer(case)
        self._fatal_baselines: dict[tuple[int, str], str] = {}

    def _timer(self, case: Case) -> str:
        return choose_timer(case.config["timer"], self.facts[case.config["device"]]["device"], case.config["mode"])

    def environment(self, case: Case) -> str:
        """A digest of the hardware and the packages."""
        facts = self.facts[case.config["device"]]
        interpreted = [is_interpreted(node) for node in (case.config["backend"], *case.config["baselines"])]
        return digest([[facts[key] for key in HARDWARE], provenance.packages(), interpreted])

    def run(
        self, case: Case, folder: Path, origin: Tree, announce: Callable[[str], None] = lambda phase: None
    ) -> Record:
        """`origin` names the sweep, its commit and, on a cluster, its environment. Logs go in FOLDER/cases."""
        started = time.perf_counter()
        config, facts = case.config, self.facts[case.config["device"]]
        if reason := self._obstacle(config["backend"], case):
            fields: Record = {"status": "unsupported", "reason": reason}
        else:
            fields = self._measure(case, folder.resolve(), announce)
        env = facts | fields.pop("env", {}) | {"timer": self._timer(case), "versions": provenance.notable_versions()}
        fields |= rates(
            fields.pop("cost", {}) | fields.get("metrics", {}),
            fields.get("latency_us"),
            facts,
            config["dtype"]["torch"],
        )
        flags = [*fields.get("flags", []), *config["backend"]["flags"]] + ["interpreted"] * is_interpreted(
            config["backend"]
        )
        if facts["device"] == "cuda" and (fields.get("roofline") or 0) > 1.25:
            flags.append("above_roofline")
        extras = {
            "id": case.id,
            "sweep": origin["sweep"],
            "env": env | {key: origin[key] for key in ("commit", "dirty")},
            "flags": flags,
            "fingerprint": fingerprint(case, origin.get("environment") or self.environment(case))
            | {"sources": fields.pop("sources", {})},
            "seconds": fields.get("seconds", {}) | {"total": time.perf_counter() - started},
        }
        return new_record(case.head, fields, extras)

    def _obstacle(self, backend: Tree, case: Case) -> str | None:
        config = case.config
        return why_unsupported(backend, config["dtype"]["name"], self.facts[config["device"]], config["search_path"])

    def _baselines(self, case: Case) -> tuple[list[Tree], list[str]]:
        """Those worth trying, and notes on those that a reader would otherwise miss."""
        usable, notes = [], []
        for node in case.config["baselines"]:
            if fate := self._fatal_baselines.get((case.group, node["name"])):
                notes.append(f"baseline {node['name']} {fate}")
            elif not (reason := self._obstacle(node, case)):
                usable.append(node)
            elif case.config["baseline"] != "auto":
                notes.append(f"baseline {node['name']} is unsupported: {reason}")
        return usable, notes

    def _measure(self, case: Case, folder: Path, announce: Callable[[str], None]) -> Record:
        stem = folder / "cases" / case.id
        log = Path(f"{stem}.log")
        with contextlib.suppress(OSError):  # a full disk is reported when the record is stored
            Path(f"{stem}.png").unlink(missing_ok=True)
            log.write_text(f"$ {case.head['command']}\n")
        while True:
            baselines, notes = self._baselines(case)
            settled = {
                "device": self.facts[case.config["device"]]["device"],
                "timer": self._timer(case),
                "baselines": baselines,
            }
            arguments = {"config": case.config | settled, "size": case.size, "stem": str(stem)}
            outcome = self.isolation.run("case", arguments, case.config["timeout"], str(log), announce)
            fields = _fields(outcome)
            step, _, culprit = (fields.get("phase") or "").partition(" ")
            if step != "baseline":
                break
            # The baseline took the process down. That is not this case's fault, so it runs again without.
            self._fatal_baselines[case.group, culprit] = (
                f"ended in {fields['status']}: {fields['reason'].partition(': ')[2]}"
            )
        for key in ("error_map", "trace"):
            if fields.get(key):
                fields[key] = str(Path(fields[key]).relative_to(folder))
        return fields | {"notes": notes + fields.get("notes", []), "log": str(log.relative_to(folder))}


def _fields(outcome: Outcome) -> Record:
    if outcome.kind == "result":
        return outcome.value
    return {"status": outcome.kind, "reason": f"{outcome.phase}: {outcome.value}", "phase": outcome.phase}
