"""The prefix cache of a model with recurrent blocks.

Its pages are no use without the state that goes with them, and a state is too large to keep for every page. So a
prompt stops at a mark or two, leaves its slot there as a snapshot, and goes on in another. A mark is near the prompt's
end, where the next turn will go on, or where it parts from an earlier prompt, as others then may.
"""

from collections import OrderedDict

from numoe.plan import PAGE_TOKENS
from numoe_orchestrator.engine.kv_cache.pages import Pages, keys_of, reusable_keys
from numoe_orchestrator.engine.sequence import Sequence

_TAIL_TOKENS = 8  # Templates end a prompt with a few tokens that they leave out of the next turn's.


class PagesAndStates(Pages):
    def __init__(self, count: int, slots: int, draft_has_states: bool) -> None:
        super().__init__(count)
        self._free_slots, self._draft_has_states = list(reversed(range(slots))), draft_has_states
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # by their last page's key, least recently used first
        self._holders: set[Sequence] = set()

    def admit(self, sequence: Sequence) -> bool:
        keys, shared = reusable_keys(sequence), len(self._prefix_of(sequence))
        resumed = len(self._usable_prefix(sequence))
        source = self._snapshots[keys[resumed - 1]] if resumed else None
        if not (self._free_slots or self._oldest_snapshot(source)) or not super().admit(sequence):
            return False
        if resumed:
            self._snapshots.move_to_end(keys[resumed - 1])
        sequence.slot = self._take_slot(source)
        sequence.source, sequence.settled = sequence.slot if source is None else source, sequence.cached
        if self._draft_has_states:  # Snapshots are only of the model that is served.
            sequence.drafted = sequence.draft_settled = 0
        marks = {shared, min(len(keys), (sequence.inputs - _TAIL_TOKENS) // PAGE_TOKENS)}
        sequence.marks = sorted(mark * PAGE_TOKENS for mark in marks if mark > resumed)
        self._holders.add(sequence)
        return True

    def is_about_to_keep(self, sequence: Sequence, others: list[Sequence]) -> bool:
        wanted = set(reusable_keys(sequence)[len(self._usable_prefix(sequence)) :])
        coming = (keys_of(other, mark)[-1] for other in others for mark in other.marks)
        return not wanted.isdisjoint(coming) or super().is_about_to_keep(sequence, others)

    def keep(self, sequence: Sequence, since: int) -> None:
        super().keep(sequence, since)
        sequence.source = sequence.slot
        if sequence.marks[:1] == [sequence.cached]:
            key = keys_of(sequence, sequence.marks.pop(0))[-1]
            if key not in self._snapshots and (self._free_slots or self._oldest_snapshot()):
                sequence.slot = self._take_slot()
                self._snapshots[key] = sequence.source

    def release(self, sequence: Sequence) -> None:
        self._holders.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.marks = []
        super().release(sequence)

    def _usable_prefix(self, sequence: Sequence) -> list[int]:
        pages = self._prefix_of(sequence)
        while pages and sequence.keys[len(pages) - 1] not in self._snapshots:
            pages.pop()
        return pages

    def _oldest_snapshot(self, but: int | None = None) -> bytes | None:
        """That no sequence has yet to read."""
        needed = {but, *(holder.source for holder in self._holders)}
        return next((key for key, slot in self._snapshots.items() if slot not in needed), None)

    def _take_slot(self, but: int | None = None) -> int:
        return self._free_slots.pop() if self._free_slots else self._snapshots.pop(self._oldest_snapshot(but) or b"")
