"""Where a process may run, how it starts others, and how they reach it."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import processes as _system
else:
    from numoe.platform.linux import processes as _system

CAN_FORK = _system.CAN_FORK
adopt_orphans = _system.adopt_orphans
allow_cpus = _system.allow_cpus
allowed_cpus = _system.allowed_cpus
become = _system.become
fork_orphan = _system.fork_orphan
hold_name = _system.hold_name
inherited_line = _system.inherited_line
kill_process = _system.kill_process
name_process = _system.name_process
new_local_address = _system.new_local_address
receive_descriptor = _system.receive_descriptor
send_descriptor = _system.send_descriptor
start_child = _system.start_child
start_with_line = _system.start_with_line
