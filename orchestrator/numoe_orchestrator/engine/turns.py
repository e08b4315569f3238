"""Lets the engines of one process take turns on the cores, since their workers would spin against each other."""

import asyncio

TURN_SECONDS = 0.2  # A change of turn leaves the earlier workers spinning for some milliseconds.


class Turns:
    """Each engine is known by an event, which ends its multi-step when it is set."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._holder: asyncio.Event | None = None
        self._ends_at = 0.0
        self._waiting = 0
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, interrupt: asyncio.Event) -> None:
        """Returns at once if the engine has the turn, unless its time is up and another engine waits."""
        loop = asyncio.get_running_loop()
        must_hand_over = self._waiting and loop.time() >= self._ends_at
        if self._holder is interrupt and not must_hand_over:
            return
        self.give_up(interrupt)
        self._waiting += 1
        self._end_turn_in_time()
        try:
            await self._lock.acquire()
        finally:
            self._waiting -= 1
        self._holder = interrupt
        self._ends_at = loop.time() + TURN_SECONDS
        self._end_turn_in_time()

    def give_up(self, interrupt: asyncio.Event) -> None:
        if self._holder is not interrupt:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._holder = None
        self._lock.release()

    def _end_turn_in_time(self) -> None:
        if not (self._holder and self._waiting):
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(self._ends_at, self._holder.set)
