"""The rows of the pictures that a worker has encoded. They are kept until the orchestrator drops them."""

from collections.abc import Collection
from typing import Any

from numoe.errors import InputError
from numoe.step import PlacedPicture, Step
from numoe_worker.executor.given_rows import GivenRows


class EncodedPictures(GivenRows):
    def __init__(self, width: int, step_rows: int, most_rows: int) -> None:
        super().__init__(width, step_rows)
        self._most_rows = most_rows
        self._by_handle: dict[bytes, Any] = {}  # Each value is a numpy array of [row, value].

    def keep_only(self, handles: Collection[bytes], coming_rows: int) -> None:
        """Drops all other pictures. Refuses if a picture of `coming_rows` would still not fit."""
        self._by_handle = {handle: rows for handle, rows in self._by_handle.items() if handle in handles}
        if sum(map(len, self._by_handle.values())) + coming_rows > self._most_rows:
            raise InputError("The pictures do not fit the plan.")

    def add(self, handle: bytes, rows: Any) -> None:
        self._by_handle[handle] = rows

    def fill_for(self, step: Step) -> None:
        first_row = 0
        for rows in step.sequences:
            for picture in rows.pictures:
                # The picture may begin in an earlier step, and end in a later one.
                start = max(picture.start, rows.position)
                stop = min(picture.end, rows.position + len(rows.tokens))
                in_step = self._rows_of(picture)[start - picture.start : stop - picture.start]
                at = first_row + start - rows.position
                self.buffer.as_array(step.row_count)[at : at + len(in_step)] = in_step
            first_row += len(rows.tokens)

    def _rows_of(self, picture: PlacedPicture) -> Any:
        encoded = self._by_handle.get(picture.handle)
        if encoded is None or len(encoded) != picture.size:
            raise InputError("The step has a picture that has not been encoded.")
        return encoded
