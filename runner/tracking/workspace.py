"""The W&B workspace over a project's runs."""

from typing import Any, Literal

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces


def _bars(title: str, metric: str, by: str, combine: Literal["median", "mean"] = "median") -> panels.BarPlot:
    return panels.BarPlot(
        title=title,
        metrics=[metric],
        groupby=panels.Config(by),
        groupby_aggfunc=combine,
        groupby_rangefunc="none",
        max_runs_to_show=1000,
        max_bars_to_show=60,
    )


def _scatter(title: str, x: panels.SummaryMetric | panels.Metric, y: str, log_x: bool) -> panels.ScatterPlot:
    legend = "${config:case} ${config:commit}"
    return panels.ScatterPlot(
        title=title, x=x, y=panels.SummaryMetric(y), log_x=log_x, log_y=True, legend_template=legend
    )


def build_workspace(entity: str, project: str, name: str) -> workspaces.Workspace:
    sections: dict[str, list[Any]] = {
        "Latency": [
            _bars("Latency by shape and backend, µs", "latency_us", "case"),
            _bars("Share of the roofline", "roofline", "case"),
        ],
        "Speed-up": [
            _bars("Speed-up over the baseline", "speedup", "case"),
            _bars("Median speed-up of each backend", "speedup", "backend"),
        ],
        "Peak memory": [_bars("Peak memory, MiB", "peak_mib", "case")],
        "Error": [_scatter("Error against latency", panels.SummaryMetric("latency_us"), "rel_l2", log_x=True)],
        "Failures": [
            _bars("Share of failed runs by backend", "failed", "backend", "mean"),
            _bars("Share of failed runs by case", "failed", "case", "mean"),
            panels.WeavePanelSummaryTable(table_name="results"),
        ],
        "History": [
            _bars("Latency by commit, µs", "latency_us", "case_at_commit"),
            _scatter("Latency over time, µs", panels.Metric("CreatedTimestamp"), "latency_us", log_x=False),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[workspaces.Section(name=title, panels=members, is_open=True) for title, members in sections.items()],
    )
