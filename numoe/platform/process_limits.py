"""The limits that a process sets for itself."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import process_limits as _system
else:
    from numoe.platform.linux import process_limits as _system

OUT_OF_CPU_TIME = _system.OUT_OF_CPU_TIME
allow_most_open_files = _system.allow_most_open_files
cpu_time_limit = _system.cpu_time_limit
end_within = _system.end_within
limit_memory_growth = _system.limit_memory_growth
open_file_limit = _system.open_file_limit
