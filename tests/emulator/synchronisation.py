"""Barriers, fences, and groups of asynchronous work."""

from dataclasses import dataclass, field

from emulator.machine import decodes
from emulator.memory import WINDOWS, Fault
from emulator.values import LANES, address, reader, writer


@dataclass
class Queue:
    """Work takes effect as late as it may: when it is waited for."""

    open: list = field(default_factory=list)
    groups: list = field(default_factory=list)


def queue(warp, kind):
    return warp.queues.setdefault(kind, Queue())


def _kind(instruction):
    return "wgmma" if instruction.words[0] == "wgmma" else "bulk" if "bulk" in instruction.words else "copy"


@decodes("wgmma.commit_group", "cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(instruction):
    def action(warp):
        work = queue(warp, _kind(instruction))
        work.groups, work.open = [*work.groups, work.open], []

    return action


@decodes("wgmma.wait_group", "cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group")
def wait(instruction):
    def action(warp):
        work = queue(warp, _kind(instruction))
        if not instruction.operands:
            commit(instruction)(warp)
        while len(work.groups) > int([*instruction.operands, 0][0]):
            for finish in work.groups.pop(0):
                finish()

    return action


@decodes("fence.proxy.async")
def proxy_fence(instruction):
    return lambda warp: warp.block.shared.unfenced.fill(False)


@decodes("bar.warp", "wgmma.fence", "setmaxnreg", collective=True)
@decodes("fence", "membar", "prefetch", "createpolicy", "nanosleep", "griddepcontrol")
def nothing(instruction):
    return lambda warp: None


@dataclass
class Meeting:
    threads: int | None
    arrived: int = 0


@decodes("bar", "barrier", collective=True)
def named_barrier(instruction):
    assert "red" not in instruction.words, instruction.text
    reads = [reader(instruction, x, "u32") for x in instruction.operands]

    def action(warp):
        block, (number, threads, *_) = warp.block, [*(warp.first(read(warp)) for read in reads), None]
        meeting = block.meetings.setdefault(number, Meeting(threads))
        if number > 15 or meeting.threads != threads:
            raise Fault(f"barrier {number} is used with {meeting.threads} and with {threads} threads")
        meeting.arrived, block.events = meeting.arrived + 32, block.events + 1

        def is_over():
            if block.meetings.get(number) is meeting and meeting.arrived >= (threads or 32 * block.live):
                del block.meetings[number]
            return block.meetings.get(number) is not meeting

        return None if is_over() or "arrive" in instruction.words else is_over

    return action


class Barrier:
    """An mbarrier. Copies that signal it land only once a thread waits for them."""

    def __init__(self, block, count):
        self.block, self.count, self.missing = block, count, count
        self.phase, self.bytes, self.copies = 0, 0, []

    def change(self, arrivals=0, size=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        self.block.events += 1
        if self.missing < 0:
            raise Fault("an mbarrier gets more arrivals than its phase expects")
        if not self.missing and not self.bytes:
            self.phase, self.missing = self.phase ^ 1, self.count

    def has_passed(self, parity):
        while self.phase == parity and self.copies:
            self.change(size=-self.copies.pop(0)())
        return self.phase != parity


def barrier_at(block, place):
    if (barrier := block.barriers.get(place % WINDOWS["shared"])) is None:
        raise Fault("an mbarrier is used before it is initialised")
    return barrier


@decodes("mbarrier")
def mbarrier(instruction):
    verb, operands = instruction.words[1], instruction.operands
    place = next(i for i, x in enumerate(operands) if x.startswith("["))
    where, number = address(instruction, operands[place]), reader(instruction, [*operands, "1"][place + 1], "u32")
    answer = writer(instruction, operands[0]) if "wait" in verb else None

    def action(warp):
        each = list(zip(where(warp)[warp.mask].tolist(), number(warp)[warp.mask].tolist(), strict=True))
        if answer:  # the other warps get a turn before the answer is no
            assert "parity" in instruction.words, instruction.text
            waits = [(barrier_at(warp.block, at), parity & 1) for at, parity in set(each)]
            patience = iter(range(1 if verb == "test_wait" else 2))

            def is_decided():
                passed = all(barrier.has_passed(parity) for barrier, parity in waits)
                answer(warp, (LANES >= 0) & passed)
                return passed or next(patience, None) is None

            return is_decided
        for at, value in each:
            if verb == "init":
                warp.block.barriers[at % WINDOWS["shared"]] = Barrier(warp.block, value)
            elif "expect_tx" in instruction.words:
                barrier_at(warp.block, at).change(int(verb == "arrive"), value)
            elif verb != "inval":
                barrier_at(warp.block, at).change(value)
        return None

    return action
