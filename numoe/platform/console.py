"""The terminal, and the signals that come from it."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import console as _system
else:
    from numoe.platform.linux import console as _system

STOP_SIGNALS = _system.STOP_SIGNALS
on_hangup = _system.on_hangup
prepare_console = _system.prepare_console
