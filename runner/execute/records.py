"""A case's record, from what its child measured or from how it was lost."""

import shlex
from dataclasses import replace

from runner.execute.device import Device
from runner.execute.resume import fingerprint
from runner.execute.support import is_interpreted
from runner.plan.case import Case
from runner.plan.overrides import spell
from runner.plan.resolve import with_knobs
from runner.plan.trees import Tree
from runner.profiling.diagnosis import diagnose
from runner.records import provenance
from runner.records.rates import rates
from runner.records.schema import Record, new_record
from runner.tuning.journal import name_of

ABOVE_ROOFLINE = 1.25


def _commit(origin: Tree) -> Tree:
    return {key: origin[key] for key in ("commit", "dirty")}


def measured_record(case: Case, fields: Record, device: Device, origin: Tree) -> Record:
    """`origin` names the sweep, its commit and, on a cluster, its environment."""
    config, facts = case.config, device.facts(case)
    if "tuning" in fields:
        return _tuned_record(case, fields, device, origin)
    if "winners" in config:
        fields |= _applied(case, device.winner(case), fields.get("notes", []))
    env = facts | fields.pop("env", {}) | {"timer": device.timer(case), "versions": provenance.notable_versions()}
    cost = fields.pop("cost", {}) | fields.get("metrics", {})
    fields |= rates(cost, fields.get("latency_us"), facts, config["dtype"]["torch"])
    flags = [*fields.get("flags", []), *config["backend"]["flags"]]
    flags += ["interpreted"] * is_interpreted(config["backend"])
    flags += ["above_roofline"] * (facts["device"] == "cuda" and (fields.get("roofline") or 0) > ABOVE_ROOFLINE)
    notes = fields.get("notes", []) + ([env["no_telemetry"]] if env.get("no_telemetry") else [])
    sources = {"sources": fields.pop("sources", {})}
    extras = {
        "id": case.id,
        "sweep": origin["sweep"],
        "env": env | _commit(origin),
        "flags": flags,
        "notes": notes,
        "fingerprint": fingerprint(case, origin.get("environment") or device.environment(case)) | sources,
    }
    record = new_record(case.head, fields, extras)
    return record | {"diagnosis": diagnose(record)} if record["task"] == "profile" else record


def _applied(case: Case, winner: Tree | None, notes: list[str]) -> Record:
    """What `tuned=DIR` did to the case."""
    if winner is None:
        return {"notes": [*notes, f"{case.config['tuned']} has no winner for this case, so it ran with its defaults"]}
    words = " ".join(f"{name}={spell(value)}" for name, value in winner.items()) or "its defaults"
    return {"knobs": case.head["knobs"] | winner, "notes": [*notes, f"tuned: {words}"]}


def _tuned_record(case: Case, fields: Record, device: Device, origin: Tree) -> Record:
    """The winner's record. It carries its candidates' records, which the collector stores beside it."""

    def knobs_of(changed: Tree) -> Tree:
        return {name: value for name, value in (case.head["knobs"] | changed).items() if value is not None}

    def candidate(knobs: Tree, found: Record) -> Record:
        words = with_knobs(case.config["space"]["command"], case.config["backend"], {n: [x] for n, x in knobs.items()})
        head: Tree = case.head | {"task": "candidate", "knobs": knobs_of(knobs), "command": shlex.join(words)}
        head["variant"] = head["variant"] | {f"backend.knobs.{name}": value for name, value in knobs.items()}
        own = replace(case, id=f"{case.id}-{name_of(knobs)}", head=head)
        return measured_record(own, {"cost": fields.get("cost", {}), **found, "log": fields["log"]}, device, origin)

    candidates = [candidate(*pair) for pair in fields.pop("candidates")]
    tuning = fields.pop("tuning") | {"winner": fields.pop("winner", None)}
    record = measured_record(case, fields | {"knobs": knobs_of(tuning["winner"] or {})}, device, origin)
    return record | {"tuning": tuning, "candidates": candidates}


def lost_record(case: Case, origin: Tree, launcher: str, status: str, reason: str) -> Record:
    """For a case that its launcher's job could not finish. The launcher stands as the phase."""
    fields = {"id": case.id, "sweep": origin["sweep"], "env": _commit(origin), "status": status}
    return new_record(case.head, fields, {"reason": f"{launcher}: {reason}", "phase": launcher})
