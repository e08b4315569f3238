"""Decides which sequences run, which is to say which have pages, and which wait."""

import bisect
from collections import deque
from collections.abc import Set

from numoe.limits import PAGE_TOKENS, max_page_table_entries
from numoe_orchestrator.engine.kv_cache.pages import PagedCache
from numoe_orchestrator.engine.sequence import Sequence

PRIORITY_SECONDS = 30  # Each level of priority counts as having waited this much longer, so no request starves.


class Admission:
    """Any one sequence must fit the cache. When several do not, the youngest is preempted, and computed again later.

    A sequence is in flight while a worker runs a step that holds it. Nothing here takes pages from such a sequence.
    """

    def __init__(self, cache: PagedCache, max_running: int) -> None:
        self.cache = cache  # It may be replaced while nothing is running.
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest is first.
        self._max_running = max_running

    @property
    def running_count(self) -> int:
        return sum(not sequence.finish_reason for sequence in self.running)

    @property
    def waiting_count(self) -> int:
        return sum(not sequence.finish_reason for sequence in self.waiting)

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=lambda each: each.arrived - PRIORITY_SECONDS * each.priority)

    def available(self, in_flight: Set[Sequence]) -> list[Sequence]:
        """Returns the running sequences that may go into a new step."""
        return [sequence for sequence in self.running if sequence not in in_flight]

    def drop_finished(self, in_flight: Set[Sequence]) -> list[Sequence]:
        """Returns the sequences whose pages it has released."""
        finished = [sequence for sequence in self.available(in_flight) if sequence.finish_reason]
        for sequence in finished:
            self._evict(sequence)
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.finish_reason)
        return finished

    def grow_running(self, in_flight: Set[Sequence]) -> list[Sequence]:
        """Finds pages for each running sequence's inputs. Returns the sequences that were preempted to free them."""
        unserved = deque(self.available(in_flight))
        preempted = []
        while unserved:
            oldest = unserved[0]
            if self.cache.grow(oldest, oldest.input_count):
                unserved.popleft()
            else:
                youngest = unserved.pop()
                self.preempt(youngest)
                preempted.append(youngest)
        return preempted

    def admit_waiting(self) -> bool:
        """Admits waiting sequences in order, until one does not fit.

        It holds back a sequence whose prefix is being computed right now, so that the sequence can reuse those pages.
        Returns whether any was held back.
        """
        held_back: list[Sequence] = []
        while self.waiting and len(self.running) + len(held_back) < self._max_running:
            sequence = self.waiting[0]
            prompts = [other for other in self.running if not other.is_decoding]
            if self.cache.is_prefix_coming(sequence, prompts):
                held_back.append(self.waiting.popleft())
            elif self.cache.admit(sequence):
                self.running.append(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(held_back))
        return bool(held_back)

    def reserve_ahead(self, sequences: list[Sequence], extra: int) -> int:
        """Tries to find each sequence pages for `extra` tokens after its inputs. Returns how many all have room for."""
        table_entries = sum(len(sequence.cache.pages) for sequence in self.running)
        table_entries += len(sequences) * (extra // PAGE_TOKENS + 1)
        if table_entries <= max_page_table_entries(self.cache.page_count):
            for sequence in sequences:
                self.cache.grow(sequence, sequence.input_count + extra)
        spare = min(self.cache.room_of(sequence) - sequence.input_count for sequence in sequences)
        return max(0, min(extra, spare))  # A long prompt has no pages for its last window yet.

    def preempt(self, sequence: Sequence) -> None:
        """Takes a running sequence's pages, and puts it at the front of the queue."""
        self._evict(sequence)
        self.waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
