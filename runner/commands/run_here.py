"""Running a plan on this machine."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

from runner.cluster.submission import take_over
from runner.errors import UsageError
from runner.execute.isolation import Forked, InProcess, Isolation
from runner.execute.local import choose_gpus, run_all
from runner.execute.resume import pending_cases
from runner.execute.station import Station
from runner.execute.vetting import vet
from runner.plan.case import Case
from runner.plan.expand import Plan
from runner.present.progress import Progress
from runner.present.summary import summarize
from runner.records import provenance
from runner.records.folder import Folder
from runner.records.schema import blank, title
from runner.tracking.account import choose_mode
from runner.tracking.publisher import Publisher


def run_here(plan: Plan) -> int:
    settings = plan.settings
    in_process = settings["in_process"]
    if in_process and len(plan.cases) > 1:
        raise UsageError(f"in_process=true runs one case, and this is {len(plan.cases)}; name one backend")
    choose_mode(settings["wandb"]["mode"])
    gpus = choose_gpus(settings["gpus"], plan.cases)
    Folder.check(settings["out"], settings["resume"])
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress(len(plan.cases), animated=not in_process))
        isolations: list[Isolation] = [InProcess()] if in_process else [Forked(gpu) for gpu in gpus]
        for isolation in isolations:
            stack.callback(isolation.close)
        cases = vet(isolations[0], plan.cases)
        progress.show("measuring the device's ceilings")
        stations = _stations(isolations, cases)

        folder = Folder.for_sweep(settings, plan.breakdown)
        stack.callback(folder.close)
        take_over(folder)
        pending = pending_cases(folder, cases, stations[0].environment)
        progress.skip(len(cases) - len(pending))
        origin = {"sweep": folder.sweep} | provenance.commit()
        publisher = stack.enter_context(Publisher(folder.path, settings["wandb"]))

        def run(station: Station, case: Case) -> None:
            name = title(blank() | case.head)
            record = station.run(case, folder.path, origin, lambda phase: progress.show(f"{name}: {phase}"))
            folder.append(record)
            progress.finish(record)
            publisher.send(record)

        try:
            run_all(stations, pending, run)
        except KeyboardInterrupt:
            stack.close()
            summarize(folder.path, (case.id for case in cases))
            print(f"Interrupted. To go on, add resume=true out={folder.path}", file=sys.stderr)
            raise
        progress.show("logging to W&B")
        farewell = publisher.finish()
    code = summarize(folder.path, (case.id for case in cases))
    if len(pending) < len(cases):
        print(f"{len(cases) - len(pending)} kept from before, {len(pending)} run now")
    if farewell:
        print(farewell)
    return code


def _stations(isolations: list[Isolation], cases: list[Case]) -> list[Station]:
    if len(isolations) == 1:
        return [Station(isolations[0], cases)]
    with ThreadPoolExecutor(len(isolations)) as pool:
        return list(pool.map(lambda isolation: Station(isolation, cases), isolations))
