"""Faults in the very moment of a switch to a new placement. Real processes cannot be made to hit that moment."""

import asyncio
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from numoe.checkpoint.stamps import ModelChangedError
from numoe.errors import InputError
from numoe_orchestrator.service import supervisor as supervising


async def about_to_switch(monkeypatch, load):
    """Returns a supervisor whose engine has been asked to pause, and the task that waits for the switch."""
    monkeypatch.setattr(supervising, "fits_beside", lambda new, old: False)
    supervisor = supervising.Supervisor(Mock(), Mock(), Mock())
    supervisor.cluster = Mock()
    supervisor.arrangement = Mock()
    supervisor._load = load
    moving = asyncio.create_task(supervisor._move(Mock()))
    await asyncio.sleep(0)
    return supervisor, moving


def test_a_file_that_changes_during_the_switch_is_named_once(monkeypatch):
    cause = ModelChangedError.for_file(Path("m.gguf"))

    async def switch():
        supervisor, moving = await about_to_switch(monkeypatch, AsyncMock(side_effect=cause))
        with pytest.raises(ModelChangedError):
            await supervisor._switch()
        await moving

    with pytest.raises(InputError) as raised:
        asyncio.run(switch())
    assert str(raised.value) == f"{cause} The old placement is being brought back."


def test_the_switch_ends_well_after_its_caller_has_been_cancelled(monkeypatch):
    load = AsyncMock()

    async def switch():
        supervisor, moving = await about_to_switch(monkeypatch, load)
        moving.cancel()
        await supervisor._switch()

    asyncio.run(switch())
    load.assert_awaited_once()
