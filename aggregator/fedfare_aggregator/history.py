"""The record of every round. Keys are immutable, so it is stored in segments."""

from collections.abc import Iterator

from fedfare_core.outputs import RoundRecord
from fedfare_core.store import Store

PREFIX = "history/"
SEGMENT_ROUNDS = 250


class History:
    """Full segments are in the store. The lines after them, `tail`, go into each checkpoint."""

    def __init__(self, store: Store, rounds: int = 0, tail: bytes = b"") -> None:
        self._store = store
        self._segments = rounds // SEGMENT_ROUNDS
        self.tail = tail

    def append(self, record: RoundRecord) -> None:
        self.tail += record.to_line()
        if record.round % SEGMENT_ROUNDS == 0:
            self._store.put(_key(self._segments), self.tail)
            self._segments, self.tail = self._segments + 1, b""

    def chunks(self) -> Iterator[bytes]:
        """The text of `rounds.jsonl`, in whole lines."""
        yield from map(self._store.get, self.keys())
        yield self.tail

    def keys(self) -> list[str]:
        return [_key(segment) for segment in range(self._segments)]

    def drop_later_segments(self) -> None:
        if later := set(self._store.list(PREFIX)).difference(self.keys()):
            self._store.delete(*later)


def _key(segment: int) -> str:
    return f"{PREFIX}{segment * SEGMENT_ROUNDS + 1:09d}.jsonl"
