"""Has pip compile the C library when it builds the wheel."""

import os
import runpy
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "native", "compile.py")))
        # The library does not link against Python, so one wheel serves every version.
        build_data["pure_python"] = False
        if sys.platform == "win32" or os.environ.get("NUMOE_BUILD_FOR_WINDOWS"):
            script["build_for_windows"]()
            build_data["artifacts"].append(script["WINDOWS_LIBRARY"].name)
            build_data["tag"] = "py3-none-win_amd64"
            return
        # The Makefile asks for this when it installs the checkout. A real wheel always has every instruction set.
        if version == "editable" and os.environ.get("NUMOE_BUILD_THIS_CPU"):
            script["build_for_this_cpu"]()
        else:
            script["build_for_every_cpu"]()
        build_data["artifacts"].append(script["LIBRARY"].name)
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
