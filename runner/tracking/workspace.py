"""The W&B workspace over a project's runs. Its sections ask the report's questions."""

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
        max_bars_to_show=1000,
    )


def _scatter(title: str, x: panels.SummaryMetric | panels.Metric, y: str, log_x: bool) -> panels.ScatterPlot:
    legend = "${config:matchup} ${config:flags} ${config:commit}"
    return panels.ScatterPlot(
        title=title, x=x, y=panels.SummaryMetric(y), log_x=log_x, log_y=True, legend_template=legend
    )


def build_workspace(entity: str, project: str, name: str) -> workspaces.Workspace:
    sections: dict[str, list[Any]] = {
        "Is anything wrong?": [
            _bars("Share of failed runs by case", "failed", "case", "mean"),
            _bars("Share of runs that lost to their baseline", "lost", "matchup", "mean"),
            panels.WeavePanelSummaryTable(table_name="results"),
        ],
        "Who wins against whom?": [
            _bars("Speed-up over the named baseline", "speedup", "matchup"),
            _bars("Latency, µs", "latency_us", "case"),
            _bars("Peak memory, MiB", "peak_mib", "case"),
        ],
        "How does it scale?": [
            _scatter("Latency, µs, against the MB moved", panels.SummaryMetric("moved_mb"), "latency_us", log_x=True),
            _scatter("TFLOP/s against FLOP per byte", panels.SummaryMetric("flop_per_byte"), "tflops", log_x=True),
            _bars("Share of the roofline", "roofline", "case"),
        ],
        "Can I trust the numbers?": [
            _bars("Share of runs with a warning flag, by sweep", "doubtful", "sweep", "mean"),
            _bars("Half-width of the latency's 95% interval, by flags", "latency_interval", "flags"),
            _scatter("Error against latency", panels.SummaryMetric("latency_us"), "rel_l2", log_x=True),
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
