"""Decides which picture the encoder works on, and which encoded pictures its worker keeps."""

from dataclasses import dataclass

from numoe.step import PictureWork
from numoe_orchestrator.engine.sequence import Picture, Sequence


@dataclass
class Encoding:
    """A moment of the encoder's work. The sequence is in flight meanwhile."""

    work: PictureWork
    sequence: Sequence


class PictureStore:
    """A picture is encoded shortly before a step needs it. So one that the prefix cache has passed never is."""

    def __init__(self, most_rows: int, step_rows: int) -> None:
        self._most_rows = most_rows
        self._step_rows = step_rows
        self._sizes: dict[bytes, int] = {}  # These are the encoded pictures. The oldest comes first.
        self._begun = b""
        self._is_working = False
        self._has_just_worked = False

    def limit(self, running: list[Sequence]) -> bool:
        """Tells each sequence how far its pictures are ready. Returns whether any has one that is not."""
        for sequence in running:
            missing = self._first_missing(sequence)
            sequence.encoded_until = missing.placed.start if missing else None
        return any(sequence.encoded_until is not None for sequence in running)

    def next_encoding(self, running: list[Sequence], available: list[Sequence]) -> Encoding | None:
        """The encoder takes turns with the steps of the sequences that do not wait for it."""
        others_wait = any(sequence.encoded_until is None for sequence in available)
        must_yield = self._has_just_worked and others_wait
        self._has_just_worked = False
        if must_yield or self._is_working:
            return None
        wanted = [(self._first_missing(sequence), sequence) for sequence in available]
        soon = [(each, sequence) for each, sequence in wanted if each and self._is_near(each, sequence)]
        if not soon:
            return None
        picture, sequence = min(soon, key=lambda pair: pair[0].placed.handle != self._begun)
        placed = picture.placed
        is_new = placed.handle != self._begun
        if is_new and not self._make_room(placed.size, running):
            return None
        self._begun = placed.handle
        self._is_working = True
        pixels = picture.pixels if is_new else b""
        return Encoding(PictureWork(placed.handle, placed.rows, placed.columns, pixels, list(self._sizes)), sequence)

    def end(self, encoding: Encoding, is_done: bool) -> None:
        self._is_working = False
        self._has_just_worked = True
        if is_done:
            self._sizes[self._begun] = encoding.work.rows * encoding.work.columns
            self._begun = b""

    def _is_near(self, picture: Picture, sequence: Sequence) -> bool:
        return picture.placed.start < sequence.cache.computed + self._step_rows

    def _first_missing(self, sequence: Sequence) -> Picture | None:
        return next((each for each in _ahead_of(sequence) if each.placed.handle not in self._sizes), None)

    def _make_room(self, rows: int, running: list[Sequence]) -> bool:
        """If there is none, steps will make it, since every picture that stays is ready for its step."""
        needed = set()
        for sequence in running:
            for picture in _ahead_of(sequence):
                if picture.placed.handle not in self._sizes:
                    break
                needed.add(picture.placed.handle)
        if sum(self._sizes[handle] for handle in needed) + rows > self._most_rows:
            return False
        for handle in [handle for handle in self._sizes if handle not in needed]:
            if sum(self._sizes.values()) + rows > self._most_rows:
                del self._sizes[handle]
        return True


def _ahead_of(sequence: Sequence) -> list[Picture]:
    return [picture for picture in sequence.pictures if picture.placed.end > sequence.cache.computed]
