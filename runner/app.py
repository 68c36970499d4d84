"""The Hydra application.

Hydra's own composition would refuse overrides such as `kernel.causal=true`, which apply only to some of a sweep's
kernels. So the planner reads those, and Hydra is given their outcome as one more config group, `hydra/planned`.
"""

import logging
import math
import sys
from collections.abc import Sequence

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.kernel_runner import launchers, sweeper
from runner.errors import UsageError
from runner.launch.jobs import WORK
from runner.launch.local import LocalExecutor
from runner.launch.master import SWEEPER
from runner.launch.other import run_frozen
from runner.launch.sweep import Sweep
from runner.plan.catalog import BUILT_IN, Catalog
from runner.plan.trees import plain


@hydra.main(config_path=str(BUILT_IN), config_name="config", version_base="1.3")
def task(config: DictConfig) -> float:
    """One job. Gives its case's latency in microseconds; without -m, that of the fastest of its cases."""
    return _perform(config)  # launchers pickle this function with its globals, so it has only the one


def _perform(config: DictConfig) -> float:
    work = WORK.get()
    return work() if work else run_frozen(config)


def register_plugins() -> None:
    """Hydra finds them by itself, except in an editable install."""
    plugins = Plugins.instance()
    for plugin in (sweeper.PlanSweeper, launchers.LocalLauncher, launchers.SlurmLauncher, launchers.OtherLauncher):
        plugins.register(plugin)


def call_hydra(catalog: Catalog, arguments: Sequence[str]) -> None:
    """Run the application with this command line."""
    before, sys.argv = sys.argv, ["runner", "--config-name", catalog.config_name, *arguments]
    handlers, level = logging.root.handlers[:], logging.root.level
    # Without that variable Hydra would print an error itself, and exit with 1.
    with catalog.in_hydra(), env_override({"HYDRA_FULL_ERROR": "1"}):
        try:
            task()
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(" ".join(str(error).split("\n\n")[0].split())) from None
        except SystemExit as stop:  # as after --hydra-help
            if stop.code:
                raise
        finally:
            sys.argv, logging.root.handlers = before, handlers
            logging.root.setLevel(level)


def launch(catalog: Catalog, sweep: Sweep) -> None:
    """With -m, Hydra hands the sweep to our sweeper. Without, its one job runs every case."""
    master = plain(sweep.master)
    node = master.pop("hydra")
    native = [word for word in node["overrides"]["task"] if catalog.is_other_group(word)]
    decided = {"run": node["run"], "sweep": node["sweep"], "job": {"name": node["job"]["name"]}}
    typed = {"overrides": {"task": [word for word in node["overrides"]["task"] if word not in native]}}
    ConfigStore.instance().store("sweep", master | {"hydra": decided | typed}, "hydra/planned", "_global_")
    settled = ("hydra.run.dir=", "hydra.sweep.dir=", "hydra.mode=", "hydra.sweeper._target_=")
    words = [word for word in node["overrides"]["hydra"] if not word.lstrip("+").startswith(settled)]
    words += [*native, "+hydra/planned=sweep", f"hydra.sweeper._target_={SWEEPER}"]
    if not sweep.jobs.is_one_job:
        call_hydra(catalog, [*words, "hydra.mode=MULTIRUN"])
        return

    executor, failures = LocalExecutor(sweep), []
    pending = sweep.admit(executor, sweep.plan.cases)

    def work() -> float:
        try:
            executor.run(pending)
        except Exception as error:  # Hydra would add a line of its own to the message
            failures.append(error)
            return math.inf
        return min(sweep.latencies(sweep.plan.cases))

    sweep.callback(WORK.reset, WORK.set(work))
    call_hydra(catalog, [*words, "hydra.mode=RUN"])
    if failures:
        raise failures[0]
