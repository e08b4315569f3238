"""Measures whole processes: the time to their first output, and their peak memory."""

import mmap
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path


def warm_up_for(path: Path) -> None:
    """Puts the file in the page cache, and touches as much memory as the file's size.

    A virtual machine's host takes back memory that has lain free, and then slows whoever touches it first.
    """
    with open(path, "rb", buffering=0) as file, mmap.mmap(-1, path.stat().st_size, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        for data in iter(lambda: file.read(1 << 24), b""):
            memory.write(data)


def seconds_to_first_output(*command: object) -> float:
    started = time.perf_counter()
    with _start(command) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise SystemExit(f"{command} printed nothing")
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def proportional_size(pid: int) -> int:
    """Returns the bytes that a process and its descendants hold, with shared pages counted once. A dead one has 0."""
    folder = Path(f"/proc/{pid}")
    children: list[str] = []
    try:
        kibibytes = re.findall(r"(?m)^Pss:\s*(\d+)", (folder / "smaps_rollup").read_text())
        for file in folder.glob("task/*/children"):
            children += file.read_text().split()
    except OSError:
        return 0
    own_size = sum(int(size) << 10 for size in kibibytes)
    return own_size + sum(proportional_size(int(child)) for child in children)


def peak_and_output(*command: object) -> tuple[int, str]:
    """Returns a command's peak memory and its output, which must fit a pipe.

    A size counts only if two readings in a row reach it. While a process forks or ends, one reading can count the
    pages that it shares twice.
    """
    peak = 0
    last_size = 0
    with _start(command) as process:
        while process.poll() is None:
            size = proportional_size(process.pid)
            peak = max(peak, min(size, last_size))
            last_size = size
            time.sleep(0.1)
        output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"{str(command)[:200]} failed")
    return peak, output.decode(errors="replace")


def _start(command: tuple[object, ...]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
