"""Builds, on Linux, numoe's wheel for Windows, and a zip that also holds Python and every package that numoe needs.

It takes Windows' Python from conda-forge, with micromamba.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from numoe import __version__

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "windows"
DIST = ROOT / "dist"
PYTHON_VERSION = "3.12"

# Windows 10 has its own C runtime. The others serve only to build or to test.
_LEFT_OUT = ("ucrtbase.dll", "api-ms-win-*", "*.pdb", "*.lib", "conda-meta", "include", "idlelib", "__pycache__")
_ONLY_ON_WINDOWS = ("colorama",)  # pip would judge the packages' conditions by the system that it runs on.


def build_wheel() -> Path:
    _run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", DIST, ROOT, NUMOE_BUILD_FOR_WINDOWS="1")
    return DIST / f"numoe-{__version__}-py3-none-win_amd64.whl"


def fetch_python() -> Path:
    folder = WORK / f"python-{PYTHON_VERSION}"
    if not (folder / "python.exe").exists():
        if not shutil.which("micromamba"):
            sys.exit("The zip needs micromamba, which fetches Windows' Python. The wheel is in dist/.")
        create = ("micromamba", "create", "-qy", "--platform", "win-64", "-c", "conda-forge", "-p", folder)
        _run(*create, f"python={PYTHON_VERSION}", "vc14_runtime", CONDA_OVERRIDE_WIN="10")
    return folder


def build_zip(wheel: Path, python: Path) -> Path:
    name = f"numoe-{__version__}-windows-x64"
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(
        python, folder / "python", ignore=shutil.ignore_patterns(*_LEFT_OUT, "lib", "bin", "share", "site-packages")
    )
    for library in (python / "Library" / "bin").glob("*.dll"):
        if not any(library.match(pattern) for pattern in _LEFT_OUT):
            shutil.copy(library, folder / "python")
    install = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:")
    for_windows = ("--platform", "win_amd64", "--python-version", PYTHON_VERSION)
    _run(*install, *for_windows, "--target", folder / "python/Lib/site-packages", f"{wheel}[webgpu]", *_ONLY_ON_WINDOWS)
    for file in (Path(__file__).with_name("numoe.cmd"), ROOT / "LICENSE"):
        shutil.copy(file, folder)
    return Path(shutil.make_archive(str(DIST / name), "zip", WORK, name))


def _run(*command: object, **env: str) -> None:
    subprocess.run([str(word) for word in command], env=os.environ | env, check=True)


if __name__ == "__main__":
    built = build_wheel()
    print(built, build_zip(built, fetch_python()), sep="\n")
