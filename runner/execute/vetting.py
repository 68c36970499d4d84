"""Asking the operators about the planned cases, before any of them runs."""

import dataclasses

from runner.execute.isolation import Isolation
from runner.plan.case import Case
from runner.records.provenance import digest

TIMEOUT = 120


def vet(isolation: Isolation, cases: list[Case], impls_are_here: bool = True) -> list[Case]:
    """The cases with their sizes. A missing function or a refused dimension raises UsageError."""
    keys = [digest([case.config[key] for key in ("kernel", "shape", "dtype", "recipe", "mode")]) for case in cases]
    configs = {key: case.config for key, case in zip(keys, cases, strict=True)}
    impls = {case.head["impl"] for case in cases if case.head["impl"] and impls_are_here}
    modules = sorted(impl for impl in impls if not impl.rpartition(":")[0].endswith(".py"))
    timeout = min(TIMEOUT, max(case.config["timeout"] for case in cases))  # an import can hang
    outcome = isolation.run("preflight", {"configs": list(configs.values()), "modules": modules}, timeout)
    if outcome.kind != "result":  # each case will meet the same fault, and record it
        return cases
    sizes = dict(zip(configs, outcome.value, strict=True))
    return [dataclasses.replace(case, size=sizes[key]) for key, case in zip(keys, cases, strict=True)]
