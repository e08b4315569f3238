"""Decides which picture the encoder works on, and which encoded pictures its worker keeps."""

from dataclasses import dataclass

from numoe.step import PictureWork
from numoe_orchestrator.engine.sequence import Picture, Sequence


@dataclass
class Encoding:
    """One call to the encoder, which does some of a picture's work. The picture's sequence is in flight meanwhile."""

    work: PictureWork
    sequence: Sequence


class PictureStore:
    """A picture is encoded only shortly before a step needs it. So a picture in a cached prefix is never encoded."""

    def __init__(self, most_rows: int, step_rows: int) -> None:
        self._most_rows = most_rows
        self._step_rows = step_rows
        self._sizes: dict[bytes, int] = {}  # This has each encoded picture's rows, by handle. The oldest comes first.
        self._begun = b""  # This is the handle of the picture that is partly encoded.
        self._is_working = False
        self._has_just_worked = False

    def limit(self, running: list[Sequence]) -> bool:
        """Tells each sequence how far its pictures are ready. Returns whether any picture is not ready."""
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
        wanted = self._needed_soon(available)
        if not wanted:
            return None
        begun = [(picture, sequence) for picture, sequence in wanted if picture.placed.handle == self._begun]
        picture, sequence = begun[0] if begun else wanted[0]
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

    def _needed_soon(self, sequences: list[Sequence]) -> list[tuple[Picture, Sequence]]:
        """Returns each sequence's first picture that is not encoded, if the sequence's next step could reach it."""
        needed = []
        for sequence in sequences:
            picture = self._first_missing(sequence)
            if picture and picture.placed.start < sequence.cache.computed + self._step_rows:
                needed.append((picture, sequence))
        return needed

    def _first_missing(self, sequence: Sequence) -> Picture | None:
        return next((each for each in _ahead_of(sequence) if each.placed.handle not in self._sizes), None)

    def _make_room(self, rows: int, running: list[Sequence]) -> bool:
        """Drops old pictures until so many more rows fit. Returns False if the pictures that must stay are too large.

        Steps will then make room, since every picture that must stay is ready for its step.
        """
        needed = set()
        for sequence in running:
            for picture in _ahead_of(sequence):
                if picture.placed.handle not in self._sizes:
                    break
                needed.add(picture.placed.handle)
        if sum(self._sizes[handle] for handle in needed) + rows > self._most_rows:
            return False
        unneeded = [handle for handle in self._sizes if handle not in needed]
        for handle in unneeded:
            if sum(self._sizes.values()) + rows > self._most_rows:
                del self._sizes[handle]
        return True


def _ahead_of(sequence: Sequence) -> list[Picture]:
    """Returns the pictures that have rows which are still to be computed."""
    return [picture for picture in sequence.pictures if picture.placed.end > sequence.cache.computed]
