"""A pipeline of shared-memory stages, with a full and an empty mbarrier for each."""

from typing import NamedTuple

from cutlass import Int32, cute

from runner.kernels.common.sm90.primitives import divide, emit


def _wait(barrier: cute.Pointer, parity: Int32) -> None:
    """The DSL's own adds a time limit, and with it three instructions."""
    code = "{\n.reg .pred p;\nAGAIN:\nmbarrier.try_wait.parity.shared.b64 p, [$0], $1;\n@!p bra AGAIN;\n}"
    emit(code, "r,r", Int32(barrier.toint()), Int32(parity))


class Pipeline(NamedTuple):
    """Slots that are filled and emptied in turn. `count` is the number of tiles that have gone through before."""

    tiles: cute.Tensor  # [rows, columns, slot · parts + part]
    barriers: cute.Tensor  # [slot, full or empty]

    def slot(self, count: Int32) -> Int32:
        return divide(count, self.barriers.shape[0])[1]

    def _barrier(self, count: Int32, which: int) -> cute.Pointer:
        return self.barriers[self.slot(count), None].iterator + which * self.barriers.shape[0]

    def full_barrier(self, count: Int32) -> cute.Pointer:
        return self._barrier(count, 0)

    def _phase(self, count: Int32) -> Int32:
        return divide(count, self.barriers.shape[0])[0] & 1

    def wait_empty(self, count: Int32) -> None:
        _wait(self._barrier(count, 1), self._phase(count) ^ 1)

    def producer_commit(self, count: Int32) -> None:
        """For one thread, where the slot was not filled by TMA."""
        cute.arch.mbarrier_arrive(self.full_barrier(count))

    def producer_acquire(self, count: Int32) -> cute.Pointer:
        """Wait until the slot is empty. Gives the barrier for the copies that fill it."""
        self.wait_empty(count)
        return self.expect_slot(self.full_barrier(count))

    def expect_slot(self, barrier: cute.Pointer) -> cute.Pointer:
        """Have that barrier wait for the bytes of one slot."""
        size = cute.size_in_bytes(self.tiles.element_type, self.tiles.layout) // self.barriers.shape[0]
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
        return barrier

    def consumer_wait(self, count: Int32) -> None:
        _wait(self.full_barrier(count), self._phase(count))

    def consumer_release(self, count: Int32) -> None:
        """Each computing warp calls it."""
        self.consumer_release_as(count, 1)

    def consumer_release_as(self, count: Int32, warps: Int32 | int) -> None:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self._barrier(count, 1), arrive_count=warps)
