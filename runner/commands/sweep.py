"""The main command: plan the cases, then show them or run them."""

import sys

from runner.cli import COMMANDS
from runner.cluster.request import Request
from runner.commands import inspection
from runner.commands.parser import Parser
from runner.errors import UsageError
from runner.plan.axes import read_axes
from runner.plan.catalog import Catalog
from runner.plan.expand import expand


def _parser() -> Parser:
    parser = Parser("", None, add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", "--hydra-help", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")  # --cfg always resolves
    choices = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=choices)
    parser.add_config_dirs()
    return parser


def main(arguments: list[str]) -> int:
    options = _parser().read(arguments)
    catalog = Catalog(options.config_dir)
    if options.help:
        inspection.print_help(catalog, list(COMMANDS))
        return 0
    axes, composed = read_axes(catalog, options.overrides, options.multirun)
    if options.info:
        inspection.print_info(catalog, options.info, options.overrides)
        return 0
    plan = None if options.cfg and not axes.keys() & {"kernel", "parts"} else expand(catalog, axes)
    for notice in catalog.notices:
        print(f"note: {notice}", file=sys.stderr)
    if options.cfg or plan is None:
        inspection.print_config(plan, catalog, composed, options.cfg, options.package)
        return 0

    launcher = composed.hydra.runtime.choices["hydra/launcher"]
    if launcher != "basic" and not options.multirun:
        raise UsageError(f"hydra/launcher={launcher} needs -m; without it, the cases would run on this machine")
    if options.dry_run or plan.settings["dry_run"]:
        inspection.print_cases(plan)
        return 0

    if launcher != "basic":
        from runner.commands.cluster import submit_plan

        return submit_plan(plan, Request.of(launcher, composed.hydra.launcher))
    from runner.commands.run_here import run_here

    return run_here(plan)
