"""The main command, and `check`, `tune` and `profile`: plan the cases, then show them or hand them to Hydra."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from hydra.core.utils import env_override
from omegaconf import DictConfig

from runner import app
from runner.cli import COMMANDS
from runner.commands import completion, inspection
from runner.commands.parser import Parser
from runner.errors import UsageError
from runner.launch import master
from runner.launch.sweep import Sweep
from runner.plan.axes import read_axes, trial_axes
from runner.plan.case import Case
from runner.plan.catalog import Catalog
from runner.plan.expand import Plan, expand
from runner.plan.overrides import Axis
from runner.present.text import printable


def _parser() -> Parser:
    parser = Parser("", None, add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")  # --cfg always resolves the job's config
    choices = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=choices)
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--config-path", "-cp")
    parser.add_config_dirs()
    for flags in (
        ["--multirun", "-m"],
        ["--run", "-r"],
        ["--shell-completion", "-sc"],
        ["--hydra-help"],
        ["--version"],
    ):
        parser.add_argument(*flags, action="store_true")
    return parser


def check(arguments: list[str]) -> int:
    return main([*arguments, "--multirun"], task="check")


def tune(arguments: list[str]) -> int:
    return main([*arguments, "--multirun"], task="tune")


def profile(arguments: list[str]) -> int:
    return main([*arguments, "--multirun"], task="profile")


def main(arguments: list[str], task: str = "measure") -> int:
    options = _parser().read(arguments)
    if options.shell_completion:
        return completion.main(options.overrides)
    app.register_plugins()
    catalog = Catalog([*filter(None, [options.config_path]), *options.config_dir], options.config_name)
    if options.help:
        inspection.print_help(catalog, list(COMMANDS))
        return 0
    if options.hydra_help or options.version:
        app.call_hydra(catalog, ["--version" if options.version else "--hydra-help"])
        return 0
    axes, composed = read_axes(catalog, options.overrides, options.multirun)
    sys.path += [folder for folder in catalog.code_path if folder not in sys.path]  # for callbacks
    master.choose_plugins(composed.hydra)
    if options.info:
        chosen = [text for text in options.overrides if text.partition("=")[2] in catalog.names(text.partition("=")[0])]
        others = [text for text in options.overrides if text.lstrip("+~").startswith("hydra.")]
        app.call_hydra(catalog, [*chosen, *others, "--info", options.info])
        return 0
    if options.cfg and not axes.keys() & {"kernel", "problem", "parts"}:
        inspection.print_config(None, catalog, composed, options.cfg, options.package)
        return 0
    return _sweep(catalog, axes, composed, options, task)


def _sweep(
    catalog: Catalog, axes: dict[str, Axis], composed: DictConfig, options: argparse.Namespace, task: str
) -> int:
    def plan_trial(overrides: Sequence[str]) -> Case:
        chosen = trial_axes(axes, [text for text in overrides if not catalog.is_other_group(text)])
        return _one_case(expand(catalog, chosen, task))

    is_search = composed.hydra.sweeper._target_ != master.SWEEPER
    if is_search and task == "tune":
        raise UsageError("tune makes its own search, so it takes no hydra/sweeper")
    if is_search:  # a first trial, to refuse what no trial could run
        if globbed := [key for key, axis in axes.items() if axis.glob]:
            raise UsageError(f"{globbed[0]}: this sweeper has no glob(); list the names")
        first = {key: replace(axis, values=axis.values[:1], continuous=False) for key, axis in axes.items()}
        if _one_case(plan := expand(catalog, first, task)).config["timer"] == "none":
            raise UsageError("a search minimises the latency, so its cases must be timed")
    else:
        plan = expand(catalog, axes, task)
    for notice in catalog.notices:
        print(f"note: {printable(notice)}", file=sys.stderr)
    if options.cfg:
        inspection.print_config(plan, catalog, composed, options.cfg, options.package)
        return 0
    master.refuse_plugins_without_multirun(composed.hydra)
    if task == "tune" and plan.settings["in_process"]:
        raise UsageError(
            "tune needs processes of its own; a candidate's record has a command that takes in_process=true"
        )
    config = master.master_config(plan, composed, axes)
    if options.dry_run or config.dry_run:
        inspection.print_cases(plan)
        if is_search:
            print("That is a first trial. The sweeper chooses the others as it goes.")
        return 0
    with (
        env_override(master.sweep_environment(config)),
        Sweep(plan, config, plan_trial if is_search else None) as sweep,
    ):
        return sweep.run(lambda: app.launch(catalog, sweep))


def _one_case(plan: Plan) -> Case:
    if len(plan.cases) > 1:
        raise UsageError(f"a trial of this sweeper must be one case, and this is {len(plan.cases)}; name one backend")
    return plan.cases[0]
