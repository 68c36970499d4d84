"""A command's cases, planned and measured in this process, which is far quicker than running the command."""

import sys
from unittest import mock

from runner.measure.job import measure_case
from runner.plan.axes import read_axes
from runner.plan.catalog import Catalog
from runner.plan.expand import expand
from runner.records.schema import new_record


def planned(*overrides, folders=(), task="measure"):
    catalog = Catalog(folders)
    return expand(catalog, read_axes(catalog, list(map(str, overrides)), True)[0], task).cases


def measured(tmp_path, *overrides, folders=(), device="cpu"):
    """The records of the cases, checked but not timed. Files that they load are forgotten afterwards."""
    records, before = [], set(sys.modules)
    with mock.patch("runner.measure.job.cap_host_memory"), mock.patch("sys.path", list(sys.path)):
        for case in planned(*overrides, folders=folders):
            config = case.config | {"device": device, "timer": "none"}
            records.append(new_record(case.head, measure_case(config, None, str(tmp_path / "case"), lambda _: None)))
    for name in set(sys.modules) - before:
        if "__sizes__" in getattr(sys.modules[name], "__dict__", {}):
            del sys.modules[name]
    return records
