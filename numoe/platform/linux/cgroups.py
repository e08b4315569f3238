"""The limits that control groups, of version 1 or 2, put on this process."""

import re
from pathlib import Path

from numoe.platform.system_files import ROOT, read_value

# Above memory.high nothing is killed, but the kernel stalls whoever allocates.
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def cpu_quota(root: Path = ROOT) -> float | None:
    """Returns the tightest quota, in CPUs, or None if there is none."""
    quotas = []
    for group in _own_groups(root):
        setting = read_value(group / "cpu.max")
        if not setting:
            setting = f"{read_value(group / 'cpu.cfs_quota_us')} {read_value(group / 'cpu.cfs_period_us')}"
        match = re.fullmatch(r"(?P<quota>\d+) (?P<period>\d+)", setting)
        if match and int(match["quota"]):
            quotas.append(int(match["quota"]) / int(match["period"]))
    return min(quotas, default=None)


def memory_limit(root: Path = ROOT) -> int | None:
    """Returns the tightest limit, in bytes, or None if there is none."""
    limits = []
    for group in _own_groups(root):
        for name in _MEMORY_LIMIT_FILES:
            setting = read_value(group / name)
            if setting.isdigit() and int(setting):
                limits.append(int(setting))
    return min(limits, default=None)


def _own_groups(root: Path) -> set[Path]:
    """Returns the folders of this process's groups, and those of their ancestors, whose limits apply too."""
    mount = root / "sys/fs/cgroup"
    groups = {mount}
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(controllers, path.lstrip("/"))
        groups.add(mount / group)
        groups.update(mount / ancestor for ancestor in group.parents)
    return groups
