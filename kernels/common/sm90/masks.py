"""Which keys each query of a sequence sees: always one run of them, which moves on by a key with each query."""

from typing import NamedTuple

import cutlass
from cutlass import Int32


class Mask(NamedTuple):
    """A query's own key is as far from the last key as the query is from the last query."""

    q_len: Int32
    kv_len: Int32
    behind: Int32  # how many keys before its own a query sees
    ahead: Int32  # and how many from its own onwards

    def start(self, token: Int32) -> Int32:
        """The first key that it sees."""
        return self._clamped(token - self.behind)

    def end(self, token: Int32) -> Int32:
        """One past the last."""
        return self._clamped(token + self.ahead)

    def transposed(self) -> "Mask":
        """With the keys as its queries: which queries see each key."""
        return Mask(self.kv_len, self.q_len, self.ahead - 1, self.behind + 1)

    def _clamped(self, token: Int32) -> Int32:
        return cutlass.max(cutlass.min(token - self.q_len, 0) + self.kv_len, 0)
