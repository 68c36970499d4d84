"""Which stored records still hold, so that resume=true can leave their cases alone."""

from collections.abc import Callable, Sequence

from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records import provenance
from runner.records.folder import Folder, read_records
from runner.records.schema import FINE, Record

IMMATERIAL = ("timeout", "search_path")


def fingerprint(case: Case, environment: str) -> Tree:
    config = {key: value for key, value in case.config.items() if key not in IMMATERIAL}
    return {"config": provenance.digest(config), "harness": provenance.harness_digest(), "environment": environment}


def still_holds(record: Record, case: Case, environment: str) -> bool:
    """Whether running the case again would measure the same thing."""
    stored = record["fingerprint"]
    return (
        record["status"] in FINE
        and all(stored.get(key) == value for key, value in fingerprint(case, environment).items())
        and provenance.are_unchanged(stored.get("sources", {}))
    )


def pending_cases(folder: Folder, cases: Sequence[Case], environment: Callable[[Case], str]) -> list[Case]:
    """The cases without a record that still holds. Their outdated records are set aside."""
    by_id = {case.id: case for case in cases}
    holds = {
        case.id: still_holds(record, case, environment(case))
        for record in read_records(folder.path)
        if (case := by_id.get(record["id"]))
    }
    folder.supersede({name for name in holds if not holds[name]})
    return [case for case in cases if not holds.get(case.id)]
