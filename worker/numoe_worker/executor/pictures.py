"""The rows of the pictures that a worker has encoded, and the buffer through which a step gets them."""

from collections.abc import Collection
from typing import Any

from numoe.errors import InputError
from numoe.graph.rows import RowsShape
from numoe.step import Step
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import HostRows


class EncodedPictures:
    def __init__(self, width: int, step_rows: int, most_rows: int) -> None:
        shape = RowsShape(width)
        self._arena = Arena()
        self.given = HostRows(self._arena.allocate(shape.buffer_bytes(step_rows), "float"), shape)
        self._most_rows = most_rows
        self._by_handle: dict[bytes, Any] = {}

    def keep_only(self, handles: Collection[bytes], coming_rows: int) -> None:
        self._by_handle = {handle: rows for handle, rows in self._by_handle.items() if handle in handles}
        if sum(map(len, self._by_handle.values())) + coming_rows > self._most_rows:
            raise InputError("The pictures do not fit the plan.")

    def add(self, handle: bytes, rows: Any) -> None:
        self._by_handle[handle] = rows

    def give_to(self, step: Step) -> None:
        first_row = 0
        for rows in step.sequences:
            for picture in rows.pictures:
                encoded = self._by_handle.get(picture.handle)
                if encoded is None or len(encoded) != picture.size:
                    raise InputError("The step has a picture that has not been encoded.")
                start = max(picture.start, rows.position)
                part = encoded[start - picture.start : rows.position + len(rows.tokens) - picture.start]
                at = first_row + start - rows.position
                self.given.as_array(step.row_count)[at : at + len(part)] = part
            first_row += len(rows.tokens)
