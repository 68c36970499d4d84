"""The sweeper that turns the planner's cases into jobs."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class PlanSweeper(Sweeper):
    """Launches the planned cases. Where another sweeper was chosen, that one picks the cases, a trial at a time."""

    def __init__(self, max_batch_size: int | None = None, **other_keys: Any) -> None:
        self.max_batch_size = max_batch_size

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.task_function = hydra_context, task_function

    def sweep(self, arguments: list[str]) -> Any:
        from runner.launch import master
        from runner.launch.sweep import CASE_ID, CURRENT

        sweep, plugins = CURRENT.get(), Plugins.instance()
        assert self.hydra_context is not None
        config = master.with_our_launcher(sweep.master)
        if sweep.plan_trial:
            search = plugins.instantiate_sweeper(
                hydra_context=self.hydra_context, task_function=self.task_function, config=config
            )
            return search.sweep(arguments)
        launcher = plugins.instantiate_launcher(self.hydra_context, self.task_function, config)
        jobs = [[*case.overrides, CASE_ID + case.id] for case in sweep.plan.cases]
        size = self.max_batch_size or len(jobs)
        return [launcher.launch(jobs[start : start + size], start) for start in range(0, len(jobs), size)]
