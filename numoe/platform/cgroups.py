"""The limits that something outside has put on this process."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import cgroups as _system
else:
    from numoe.platform.linux import cgroups as _system

cpu_quota = _system.cpu_quota
memory_limit = _system.memory_limit
