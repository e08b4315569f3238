"""This machine's NUMA nodes, CPUs, caches and memory. `root` lets tests imitate a Linux machine."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import topology as _system
else:
    from numoe.platform.linux import topology as _system

available_memory = _system.available_memory
cpu_flags = _system.cpu_flags
cpuset_memory_nodes = _system.cpuset_memory_nodes
efficiency_cpus = _system.efficiency_cpus
is_wsl = _system.is_wsl
last_level_cache_bytes = _system.last_level_cache_bytes
last_level_cache_of = _system.last_level_cache_of
numa_nodes = _system.numa_nodes
physical_cores = _system.physical_cores
policy_memory_nodes = _system.policy_memory_nodes
unused_memory_on = _system.unused_memory_on
