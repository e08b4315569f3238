"""Runs the slow parts of reading a request on threads, so that large requests hold up only each other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

LARGE_BYTES = 64 << 10

# Work that has not begun is dropped when its caller is cancelled, as it is when the client goes away.
_SMALL_LANE = ThreadPoolExecutor(8, "small-requests")
_LARGE_LANE = ThreadPoolExecutor(2, "large-requests")
_GRAMMAR_LANE = ThreadPoolExecutor(2, "grammars")


async def off_the_loop(size: int, work: Callable[[], Result], has_grammar: bool = False) -> Result:
    """`size` is that of the work's input, in bytes. Even a short grammar can be slow to compile."""
    lane = _GRAMMAR_LANE if has_grammar else _SMALL_LANE
    if size > LARGE_BYTES:
        lane = _LARGE_LANE
    return await asyncio.get_running_loop().run_in_executor(lane, work)
