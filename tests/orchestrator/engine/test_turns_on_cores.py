"""Engines that take turns on the cores."""

import asyncio

from numoe_orchestrator.engine import turns
from numoe_orchestrator.engine.turns import Turns


def test_busy_engines_alternate_and_never_run_together(monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0.01)
    shared = Turns()
    events = []

    async def engine(name):
        interrupt = asyncio.Event()
        for _ in range(3):
            await shared.take(interrupt)
            events.append(name)
            await (asyncio.sleep(0) if len(events) > 9 else interrupt.wait())  # The last has nobody to end its turn.
            interrupt.clear()
            events.append(name)
        shared.give_up(interrupt)

    async def both():
        async with asyncio.timeout(60):
            await asyncio.gather(engine("a"), engine("b"))

    asyncio.run(both())
    assert "".join(events) == "aabb" * 3


def test_an_engine_that_is_alone_is_never_interrupted(monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)

    async def alone():
        shared = Turns()
        interrupt = asyncio.Event()
        for _ in range(3):
            await shared.take(interrupt)
            await asyncio.sleep(0.001)
        return interrupt.is_set()

    assert not asyncio.run(alone())
