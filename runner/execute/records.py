"""A case's record, from what its child measured or from how it was lost."""

from runner.execute.device import Device
from runner.execute.resume import fingerprint
from runner.execute.support import is_interpreted
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records import provenance
from runner.records.rates import rates
from runner.records.schema import Record, new_record

ABOVE_ROOFLINE = 1.25


def _commit(origin: Tree) -> Tree:
    return {key: origin[key] for key in ("commit", "dirty")}


def measured_record(case: Case, fields: Record, device: Device, origin: Tree) -> Record:
    """`origin` names the sweep, its commit and, on a cluster, its environment."""
    config, facts = case.config, device.facts(case)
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
    return new_record(case.head, fields, extras)


def lost_record(case: Case, origin: Tree, launcher: str, status: str, reason: str) -> Record:
    """For a case that its launcher's job could not finish. The launcher stands as the phase."""
    fields = {"id": case.id, "sweep": origin["sweep"], "env": _commit(origin), "status": status}
    return new_record(case.head, fields, {"reason": f"{launcher}: {reason}", "phase": launcher})
