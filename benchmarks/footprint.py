"""Time to the first token, and peak memory, of whole processes."""

import mmap
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path


def warm_up_for(path: Path) -> None:
    """Puts the file in the page cache, and touches as much memory as it has.

    A virtual machine's host takes back memory that has lain free, and then slows whoever touches it first.
    """
    with open(path, "rb", buffering=0) as file, mmap.mmap(-1, path.stat().st_size, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        while data := file.read(1 << 24):
            memory.write(data)


def seconds_to_first_output(*command: object) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise SystemExit(f"{command} printed nothing")
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def proportional_size(pid: str) -> int:
    """Of a process and its descendants."""
    with suppress(OSError):
        own = re.findall(r"(?m)^Pss:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
        return sum(int(size) << 10 for size in own) + sum(map(proportional_size, children))
    return 0


def peak_and_output(*command: object) -> tuple[int, str]:
    """Its output must fit a pipe."""
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, proportional_size(str(process.pid)))
            time.sleep(0.1)
        output = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"{str(command)[:200]} failed")
    return peak, output.decode(errors="replace")
