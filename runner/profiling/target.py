"""The program that ncu runs. It is given a file with a case's config, and shows ncu one warmed call."""

import pickle
import sys
from pathlib import Path

import torch

from runner.checking.subject import Subject
from runner.measure import targets
from runner.measure.device import choose_device
from runner.measure.spec import synchronize
from runner.measure.trial import measuring
from runner.measure.unchecked import unchecked_workload


def main() -> None:
    config = pickle.loads(Path(sys.argv[1]).read_bytes())
    targets.extend_path(config["import_path"])
    device, backend = choose_device(config["device"]), targets.backend_of(config["backend"])
    with measuring():
        subject = Subject(backend, unchecked_workload(config, backend, device))
        subject.set_up()
        subject.stage(0).run()
        call = subject.stage(0)
        synchronize(device)
        with torch.cuda.profiler.profile():
            call.run()
            synchronize(device)


if __name__ == "__main__":
    main()
