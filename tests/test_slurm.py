"""Sweeps on a real SLURM, which .ci/slurm starts."""

import os
import re
import shutil
import signal
import subprocess

import pytest
from harness import FIXTURES, QUICK, finish, impls, read, start, wait_until
from omegaconf import OmegaConf
from test_planning import plan

from runner.cluster.request import Request
from runner.cluster.scheduler import State
from runner.plan.catalog import BUILT_IN

pytest.importorskip("submitit")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
LEAVE = "hydra.launcher.wait=false"


def request_for(**keys):
    return Request.of("slurm", OmegaConf.merge(OmegaConf.load(BUILT_IN / "hydra/launcher/slurm.yaml"), keys))


def test_5000_cases_fit_an_array_with_each_shapes_backends_together():
    cases = plan("kernel=toy", "shape.rows=range(1,2501)")
    tasks = request_for(cases_per_task=1).pack(cases, 1001)
    assert len(tasks) <= 1000 and [case for task in tasks for case in task] == cases
    assert sum(len({case.group for case in task}) for task in tasks) == 2500


def test_what_is_asked_of_slurm():
    assert request_for().sbatch_parameters()["gres"] == "gpu:1"
    assert "gres" not in request_for(gpus_per_node=0).sbatch_parameters()
    asked = request_for(gpu_type="h100", account="lab", partition="p", timeout_min=5).sbatch_parameters()
    assert [asked[key] for key in ("gres", "account", "partition", "time")] == ["gpu:h100:1", "lab", "p", 5]


@pytest.mark.parametrize(
    ("reason", "is_stuck"),
    [
        ("Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions", False),
        ("ReqNodeNotAvail, Reserved for maintenance", False),
        ("QOSMaxJobsPerUserLimit", False),
        ("Priority", False),
        ("PartitionTimeLimit", True),
        ("JobHeldUser", True),
        ("launch failed requeued held", True),
        ("QOSMaxGRESPerJob", True),
    ],
)
def test_only_what_a_person_must_mend_ends_the_wait(reason, is_stuck):
    assert State("PENDING", reason).is_stuck == is_stuck


class Cluster:
    """Commands run in `cwd`, on a copy of the toy operator."""

    def __init__(self, cwd):
        self.cwd, self.enter = cwd, f"{os.environ['RUNNER_TEST_SLURM']}/enter"
        self.configs = shutil.copytree(FIXTURES, cwd / "configs")
        self.sweep = ["-cd", self.configs, "kernel=toy", *QUICK, "hydra/launcher=slurm", "out=sweep", "-m"]

    def slurm(self, *command):
        return subprocess.check_output([self.enter, *command], text=True, cwd=self.cwd)

    def start(self, *arguments):
        return start(self.cwd, *arguments, prefix=[self.enter])

    def run(self, *arguments):
        return finish(self.start(*arguments), self.cwd)

    def start_held(self, *extra):
        """A task that finishes one case and then waits in the second of three. Gives the submitter and the job."""
        (self.cwd / "hold").touch()
        process = self.start(*self.sweep, impls("double", "waits", "add"), *extra)
        wait_until((self.cwd / "waiting").exists)
        self.first = next(self.cwd.glob("sweep/slurm/0/records/*.json")).read_text()
        return process, self.slurm("squeue", "-h", "-o", "%i").strip()

    def release(self):
        (self.cwd / "hold").unlink()

    def statuses(self):
        """Of the held sweep, whose first record must still be the original."""
        assert (self.cwd / "sweep/results.jsonl").read_text().startswith(self.first)
        return [record["status"] for record in read(self.cwd / "sweep")]

    def is_idle(self):
        return not self.slurm("squeue", "-h").strip()


@pytest.fixture
def cluster(tmp_path):
    if "RUNNER_TEST_SLURM" not in os.environ:
        pytest.skip(f"no test cluster: {os.environ.get('RUNNER_TEST_NO_SLURM', '.ci/run starts one')}")
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.slurm("scancel", "--me")
    wait_until(cluster.is_idle)


def test_a_sweep_with_a_crash_in_it(cluster):
    sweep = [*cluster.sweep, "shape=tiny,wide", impls("tells", "segfaults"), "hydra.launcher.cases_per_task=1"]
    done = cluster.run(*sweep, "hydra.launcher.gpu_type=pretend", "wandb.mode=offline")
    records = sorted(done.records, key=lambda record: (record["shape"], record["status"]))
    assert done.code == 1 and [record["status"] for record in records] == ["crash", "pass"] * 2
    jobs = [record["env"]["slurm_job"] for record in records]
    assert jobs[0] == jobs[1] != jobs[2] == jobs[3]
    assert all("JobState=FAILED" in cluster.slurm("scontrol", "show", "job", job) for job in jobs)
    assert re.search(r"gpus [01] ", (cluster.cwd / "sweep" / records[1]["log"]).read_text())
    assert len(list(cluster.cwd.glob("sweep/wandb/offline-run-*"))) == 5


def test_submit_leave_and_collect_with_the_configs_as_they_were(cluster):
    done = cluster.run(*cluster.sweep, LEAVE, "+hydra.launcher.additional_parameters.hold=true")
    job = re.search(r"job (\d+)", done.out)[1]
    (cluster.configs / "kernel/toy.yaml").write_text("broken: [")
    status = cluster.run("status", "sweep").out
    assert done.code == 0 and "0 of 2 finished" in status and "JobHeld" in status
    assert cluster.run("collect", "sweep").code == 1 and done.records == []
    cluster.slurm("scontrol", "release", job)
    for extra in (["--wait"], []):
        assert cluster.run("collect", "sweep", *extra).code == 0
        assert [(record["status"], record["dims"]["rows"]) for record in done.records] == [("pass", 33)] * 2


@pytest.mark.parametrize("how", ["requeued", "warned", "preempted"])
def test_a_task_that_comes_back_goes_on_where_it_stopped(cluster, how):
    process, job = cluster.start_held("hydra.launcher.timeout_min=5")
    if how == "requeued":
        cluster.slurm("scontrol", "requeue", job)
    elif how == "warned":
        cluster.slurm("scancel", "--signal=USR2", job)
    else:
        cluster.slurm("sbatch", "--partition=urgent", "--gres=gpu:2", "--wrap=true")
    wait_until(lambda: "PD" in cluster.slurm("squeue", "-h", "-o", "%t", "-j", job))
    cluster.release()
    assert finish(process, cluster.cwd).code == 0 and cluster.statuses() == ["pass"] * 3


@pytest.mark.parametrize(("how", "status"), [("cancelled", "crash"), ("crashed", "crash"), ("timed out", "timeout")])
def test_a_task_that_ends_early_loses_nothing_and_can_be_resumed(cluster, how, status):
    process, job = cluster.start_held("hydra.launcher.max_num_timeout=0")
    if how == "cancelled":
        assert cluster.run("cancel", "sweep").code == 0
    elif how == "crashed":
        cluster.slurm("scancel", "--signal=KILL", f"{job}.0")
    else:
        cluster.slurm("scontrol", "update", f"job={job}", "EndTime=now+2")
    done = finish(process, cluster.cwd)
    assert done.code == 1 and cluster.statuses() == ["pass", status, status]
    assert "during this case" in done.records[1]["reason"] and (cluster.cwd / "sweep" / done.records[1]["log"]).exists()
    cluster.release()
    resumed = cluster.run(*cluster.sweep, impls("double", "waits", "add"), "resume=true")
    assert resumed.code == 0 and "2 cases in 1 task" in resumed.out and cluster.statuses() == ["pass"] * 3


def test_ctrl_c_cancels_the_jobs(cluster):
    process, _ = cluster.start_held()
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, cluster.cwd).code == 130 and cluster.statuses() == ["pass"]
    wait_until(cluster.is_idle, 30)


def test_a_job_that_can_never_start_is_not_waited_for(cluster):
    done = cluster.run(*cluster.sweep, "hydra.launcher.partition=brief")
    assert done.code == 1 and "PartitionTimeLimit" in done.err
    assert "still has jobs" in cluster.run(*cluster.sweep, "resume=true").err


def test_a_refused_submission_is_one_line_and_leaves_the_folder_usable(cluster):
    done = cluster.run(*cluster.sweep, "hydra.launcher.partition=nowhere")
    assert done.code == 2 and "nvalid partition" in done.err and len(done.err.splitlines()) == 1
    done = cluster.run(*cluster.sweep, "device=cuda")  # the node's to judge, not the submitter's
    assert done.code == 1 and all("no CUDA device" in record["reason"] for record in done.records)


def test_submitting_from_an_allocation_with_a_users_variables_and_hydras_settings(cluster):
    (cluster.cwd / "hooks.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Mark(Callback):\n    def on_job_end(self, config, **_):\n        open('mark', 'w')\n"
    )
    sweep = [word if word != "hydra/launcher=slurm" else "hydra/launcher=submitit_slurm" for word in cluster.sweep]
    sweep += [impls("tells"), "hydra.launcher.gpus_per_task=1", "hydra.job.chdir=true"]
    inside = [cluster.enter, "salloc", "--quiet", "--ntasks=2", "--mem=100"]
    process = start(
        cluster.cwd, *sweep, "+hydra.callbacks.m._target_=hooks.Mark", prefix=inside, SQUEUE_PARTITION="brief"
    )
    done = finish(process, cluster.cwd)
    (record,) = done.records
    job = cluster.slurm("scontrol", "show", "job", record["env"]["slurm_job"])
    assert done.code == 0 and "JobState=COMPLETED" in job and "Requeue=1" in job
    assert re.search(r"gpus [01] ", (cluster.cwd / "sweep" / record["log"]).read_text())
    assert (cluster.cwd / "sweep/0/mark").exists()


def test_a_record_that_shows_late_is_waited_for(cluster):
    done = cluster.run(*cluster.sweep, impls("double"), "timer=none", LEAVE)
    wait_until(cluster.is_idle)
    (file,) = cluster.cwd.glob("sweep/slurm/0/records/*.json")
    hidden = file.rename(cluster.cwd / "hidden")
    collecting = cluster.start("collect", "sweep", "--wait")
    with pytest.raises(subprocess.TimeoutExpired):
        collecting.wait(8)
    hidden.rename(file)
    assert finish(collecting, cluster.cwd).code == 0 and [record["status"] for record in done.records] == ["pass"]
