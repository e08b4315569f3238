"""The worker process, which starts in one of two ways.

`python -m numoe_worker --holder` is for an orchestrator on this host. It inherits its line: see holder.py.

`python -m numoe_worker ADDRESS --remote SETTINGS_AS_JSON` comes from `numoe worker`. It lives until it gets a signal.
"""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

from numoe.platform.console import STOP_SIGNALS, prepare_console
from numoe.platform.processes import inherited_line
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe_worker.executor.runner import Runner
from numoe_worker.holder import Holder
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.listening import listening
from numoe_worker.server.remote import RemoteHost
from numoe_worker.server.store import Store

_SIGNAL_SECONDS = 0.2  # The main thread polls, because a signal that another thread takes does not wake it.


def _serve_remote(address: str, settings: dict[str, Any]) -> None:
    security = Security.from_environment()
    own_models = Path(settings["models"]) if settings["models"] else None
    store = Store(own_models, DiskCache(Path(settings["cache"]), settings["cache_bytes"]))
    host = RemoteHost(pb.Host(**settings["host"]), store)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda taken, _: signals.append(taken))

    with listening(Runner(), address, security, security.worker_token, host) as bound:
        _announce(json.dumps({"address": bound}) if settings["json"] else f"Listening on {bound}")
        if settings["until_input_ends"]:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.stdin.read()
        else:
            while not signals:
                time.sleep(_SIGNAL_SECONDS)


def _announce(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:
        sys.stdout = None  # The orchestrator has gone already, and nothing is left to flush at exit.


if __name__ == "__main__":
    prepare_console()
    match sys.argv[1:]:
        case [address, "--remote", settings]:
            _serve_remote(address, json.loads(settings))
        case ["--holder"]:
            Holder(inherited_line()).run()
        case _:
            sys.exit(__doc__)
