"""The KV cache of a model with recurrent blocks, which also has slots for their states.

A cached page is no use without the state that goes with it, and a state is too large to keep for every page. So a
prompt stops at a few positions, leaves its slot behind as a snapshot, and goes on in another slot. One such position is
near the prompt's end, where the next turn will go on. Another is where the prompt parts from an earlier prompt, since
later prompts may part there too. The rest are at the ends of messages, since agents rewrite their earlier turns.
"""

from collections import OrderedDict

from numoe.limits import PAGE_TOKENS
from numoe_orchestrator.engine.kv_cache.pages import PagedCache, keys_of, reusable_keys
from numoe_orchestrator.engine.kv_cache.pool import Location
from numoe_orchestrator.engine.kv_cache.windows import WindowPages
from numoe_orchestrator.engine.sequence import Sequence

_TAIL_TOKENS = 8  # Templates end a prompt with a few tokens that they leave out of the next turn's prompt.
_LEAST_PAGES_APART = 8  # Each stop costs a step, and so a reading of the weights.
_SLOTS_PER_MESSAGE_STOP = 3  # A prompt leaves most of the slots to other conversations.


class RecurrentCache(PagedCache):
    def __init__(
        self, page_count: int, slot_count: int, draft_has_states: bool, windows: WindowPages | None = None
    ) -> None:
        super().__init__(page_count, windows)
        self._draft_has_states = draft_has_states
        self._most_message_stops = slot_count // _SLOTS_PER_MESSAGE_STOP + 1
        self._slot_generations = [0] * slot_count
        self._free_slots = list(reversed(range(slot_count)))
        # This has each snapshot's slot, by the key of its last page. The least recently used is first.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._admitted: set[Sequence] = set()

    def admit(self, sequence: Sequence) -> bool:
        keys = reusable_keys(sequence)
        shared_pages = len(self._cached_prefix(sequence))
        resumed_pages = len(self._usable_prefix(sequence))
        snapshot = self._snapshots[keys[resumed_pages - 1]] if resumed_pages else None
        if not self._has_slot(keep=snapshot):
            return False
        if not super().admit(sequence):
            return False

        if resumed_pages:
            self._snapshots.move_to_end(keys[resumed_pages - 1])
        state = sequence.recurrent
        state.slot = self._take_slot(keep=snapshot)
        state.source = state.slot if snapshot is None else snapshot
        state.settled = sequence.cache.computed
        if self._draft_has_states:  # There are snapshots only of the served model.
            sequence.draft.computed = 0
            sequence.draft.settled = 0

        pages_before_tail = min(len(keys), (sequence.input_count - _TAIL_TOKENS) // PAGE_TOKENS)
        message_stops = self._message_stops(sequence, resumed_pages, pages_before_tail)
        stops = sorted({shared_pages, pages_before_tail, *message_stops})
        state.snapshot_positions = [pages * PAGE_TOKENS for pages in stops if pages > resumed_pages]
        self._admitted.add(sequence)
        return True

    def is_prefix_coming(self, sequence: Sequence, others: list[Sequence]) -> bool:
        resumed_pages = len(self._usable_prefix(sequence))
        wanted = set(reusable_keys(sequence)[resumed_pages:])
        for other in others:
            for position in other.recurrent.snapshot_positions:
                if keys_of(other, position)[-1] in wanted:
                    return True
        return super().is_prefix_coming(sequence, others)

    def commit(self, sequence: Sequence, old_computed: int, had_drafts: bool = False) -> None:
        super().commit(sequence, old_computed, had_drafts)
        state = sequence.recurrent
        state.source = state.slot
        # A state cannot be rolled back, so it stays behind the draft tokens, and catches up in the next step.
        state.settled = old_computed + 1 if had_drafts else sequence.cache.computed
        if state.snapshot_positions and state.snapshot_positions[0] == sequence.cache.computed:
            self._leave_snapshot(sequence, state.snapshot_positions.pop(0))

    def take_restored(self, sequence: Sequence, page_count: int) -> None:
        """The sequence's own slot has the state that follows the restored pages, and becomes a snapshot."""
        position = sequence.cache.computed + page_count * PAGE_TOKENS
        state = sequence.recurrent
        state.snapshot_positions = [position, *(stop for stop in state.snapshot_positions if stop > position)]
        super().take_restored(sequence, page_count)

    def locate_snapshot(self, key: bytes) -> Location | None:
        slot = self._snapshots.get(key)
        return None if slot is None else Location(slot, self._slot_generations[slot])

    def release(self, sequence: Sequence) -> None:
        self._admitted.remove(sequence)
        self._free_slots.append(sequence.recurrent.slot)
        sequence.recurrent.snapshot_positions = []
        super().release(sequence)

    def _can_go_on_from(self, keys: list[bytes]) -> bool:
        return keys[-1] in self._snapshots and super()._can_go_on_from(keys)

    def _message_stops(self, sequence: Sequence, first: int, last: int) -> list[int]:
        """Returns the ends of some messages, spread between two other stops. All are counted in pages."""
        ends = {position // PAGE_TOKENS for position in sequence.message_ends}
        stops: list[int] = []
        latest = first
        for number in range(1, self._most_message_stops + 1):
            even_place = first + (last - first) * number // (self._most_message_stops + 1)
            allowed = range(latest + _LEAST_PAGES_APART, last - _LEAST_PAGES_APART + 1)
            distances = [(abs(end - even_place), end) for end in ends if end in allowed]
            if distances:
                _, latest = min(distances)
                stops.append(latest)
        return stops

    def _leave_snapshot(self, sequence: Sequence, position: int) -> None:
        key = keys_of(sequence, position)[-1]
        if key not in self._snapshots and self._has_slot():
            sequence.recurrent.slot = self._take_slot()
            self._snapshots[key] = sequence.recurrent.source

    def _has_slot(self, keep: int | None = None) -> bool:
        return bool(self._free_slots) or self._spare_snapshot(keep) is not None

    def _take_slot(self, keep: int | None = None) -> int:
        if self._free_slots:
            slot = self._free_slots.pop()
        else:
            key = self._spare_snapshot(keep)
            assert key is not None
            slot = self._snapshots.pop(key)
        self._slot_generations[slot] += 1
        return slot

    def _spare_snapshot(self, keep: int | None) -> bytes | None:
        """Returns the key of the oldest snapshot that no sequence has yet to read, and that is not in slot `keep`."""
        needed = {sequence.recurrent.source for sequence in self._admitted}
        for key, slot in self._snapshots.items():
            if slot != keep and slot not in needed:
                return key
        return None
