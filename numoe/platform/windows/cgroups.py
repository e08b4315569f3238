"""Windows has no control groups. The limits of a job that the process was started in are not read."""

from pathlib import Path

from numoe.platform.system_files import ROOT


def cpu_quota(root: Path = ROOT) -> float | None:
    return None


def memory_limit(root: Path = ROOT) -> int | None:
    return None
