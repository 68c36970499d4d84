"""What the parent knows of a worker's device. It learns it from a child."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import RunError, UsageError
from runner.execute.isolation import Isolation
from runner.execute.support import choose_timer, is_interpreted, why_unsupported
from runner.plan.case import Case
from runner.plan.trees import Tree
from runner.records import provenance
from runner.records.winners import device_name

PROBE_TIMEOUT = 300
HARDWARE = ("device", "gpu", "driver", "cpu", "threads", "python", "torch")


def probe(isolation: Isolation, device: str, dtypes: Sequence[str] = ()) -> Tree:
    outcome = isolation.run("probe", {"name": device, "dtypes": list(dtypes)}, PROBE_TIMEOUT)
    if outcome.kind != "result":
        raise RunError(f"cannot use the device: {outcome.value}")
    return outcome.value


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Device:
    def __init__(self, isolation: Isolation) -> None:
        self.isolation = isolation
        self._facts: dict[str, Tree] = {}  # by the value of `device`
        self._dtypes: set[str] = set()

    def examine(self, cases: Sequence[Case], ceilings: bool = True) -> None:
        """Look at the devices that the cases ask for, measure their ceilings, and refuse what cannot run on them."""
        dtypes = {case.config["dtype"]["torch"] for case in cases if ceilings and case.config["timer"] != "none"}
        if not dtypes <= self._dtypes:
            self._dtypes, self._facts = self._dtypes | dtypes, {}
        for name in {case.config["device"] for case in cases} - self._facts.keys():
            self._facts[name] = probe(self.isolation, name, sorted(self._dtypes))
        for case in cases:
            self.timer(case)
            self.winner(case)

    def winner(self, case: Case) -> Tree | None:
        """The knobs that `tuned=DIR` has for the case on this device, if any."""
        if not (winners := case.config.get("winners")):
            return None
        if (name := device_name(self.facts(case))) not in winners:
            where = f"tuned={case.config['tuned']} was tuned on {' and '.join(winners)}, and this is {name}"
            raise UsageError(f"{where}; tune again here")
        return winners[name]

    def facts(self, case: Case) -> Tree:
        return self._facts[case.config["device"]]

    def timer(self, case: Case) -> str:
        return choose_timer(case.config["timer"], self.facts(case)["device"], case.config["mode"])

    def obstacle(self, backend: Tree, case: Case) -> str | None:
        """Why that backend cannot run the case here."""
        return why_unsupported(backend, case.config["dtype"]["name"], self.facts(case), case.config["search_path"])

    def environment(self, case: Case) -> str:
        """A digest of the hardware and the packages."""
        interpreted = [is_interpreted(node) for node in (case.config["backend"], *case.config["baselines"])]
        return provenance.digest([[self.facts(case)[key] for key in HARDWARE], provenance.packages(), interpreted])

    def turn(self, case: Case) -> contextlib.AbstractContextManager[None]:
        """Inside, no other sweep of this user times a case on this GPU."""
        if not (uuid := self.facts(case).get("gpu_uuid")) or self.timer(case) == "none":
            return contextlib.nullcontext()
        return locked(Path(tempfile.gettempdir(), f"kernel-runner-{os.getuid()}-{uuid}.lock"))
