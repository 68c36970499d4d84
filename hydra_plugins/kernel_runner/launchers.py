"""The launchers. Each has an executor that runs cases; the sweep does what is common to them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

if TYPE_CHECKING:
    from runner.launch.sweep import Executor, Sweep


class CaseLauncher(Launcher):
    def __init__(self, **keys: Any) -> None:
        """The executor reads `hydra.launcher` itself."""

    @abstractmethod
    def executor_for(self, sweep: "Sweep") -> "Executor": ...

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from runner.launch.sweep import CURRENT

        self.sweep = CURRENT.get()
        self.sweep.jobs.callbacks, self.sweep.jobs.task_function = hydra_context.callbacks, task_function
        self.executor = self.executor_for(self.sweep)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Each job returns its case's latency, from its record, whether that was measured now or kept from before."""
        cases = [self.sweep.case_of(overrides) for overrides in job_overrides]
        if pending := self.sweep.admit(self.executor, cases):
            self.executor.run(pending)
        returns = [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
        for job, latency in zip(returns, self.sweep.latencies(cases), strict=True):
            job.return_value = latency
        return returns


class LocalLauncher(CaseLauncher):
    """This machine's GPUs, or its CPU."""

    def executor_for(self, sweep: "Sweep") -> "Executor":
        from runner.launch.local import LocalExecutor

        return LocalExecutor(sweep)


class SlurmLauncher(CaseLauncher):
    """A SLURM job array."""

    def executor_for(self, sweep: "Sweep") -> "Executor":
        from runner.cluster.executor import SlurmExecutor

        return SlurmExecutor(sweep)


class OtherLauncher(CaseLauncher):
    """Stands between the sweeper and any other Hydra launcher."""

    def executor_for(self, sweep: "Sweep") -> "Executor":
        from runner.launch.other import OtherExecutor

        return OtherExecutor(sweep)
