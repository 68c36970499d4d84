"""A task's output on its way to a file of bounded size."""

import contextlib

KEPT = 2**21  # bytes from the start of the output, and as many from its end


class CappedLog:
    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self.tail = bytearray()

    def write(self, data: bytes) -> None:
        room = max(KEPT - self.size, 0)
        self.size += len(data)
        self._append(data[:room])
        self.tail += data[room:]
        del self.tail[:-KEPT]

    def close(self) -> None:
        if (dropped := self.size - 2 * KEPT) > 0:
            self._append(f"\n[{dropped:,} bytes left out]\n".encode())
        self._append(self.tail)

    def _append(self, data: bytes | bytearray) -> None:
        if data:
            with contextlib.suppress(OSError), open(self.path, "ab") as file:  # a full disk shows when records fail
                file.write(data)
