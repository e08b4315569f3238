"""numoe's zip for Windows, unpacked under Wine."""

import os
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from numoe import __version__
from tests.support.builds import BUILD, ROOT

# Wine 8 lacks this function, which every extension that is written in Rust imports.
_RANDOM_SOURCE = """
int SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) { return SystemFunction036(buffer, size); }
"""
_PROGRAMS = ("wine", "xvfb-run", "micromamba", "x86_64-w64-mingw32-gcc")


@dataclass
class Wine:
    folder: Path

    @property
    def env(self):
        settings = {
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,wbemprox=",
            "LC_ALL": "C.UTF-8",
        }
        return {**os.environ, **settings, "WINEPREFIX": str(BUILD / "wine")}

    def command(self, *words):
        """Paths are given as Windows writes them."""
        texts = [windows_path(word) if isinstance(word, Path) else str(word) for word in words]
        return ["wine", "cmd", "/c", "call", windows_path(self.folder / "numoe.cmd"), *texts]

    def start(self, *words, prefix=()):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*prefix, *self.command(*words)], env=self.env, encoding="utf-8", errors="replace", **pipes
        )

    def output(self, *words, prefix=()):
        with self.start(*words, prefix=prefix) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def unpacked(parent):
    missing = [program for program in _PROGRAMS if not shutil.which(program)]
    if missing:
        pytest.skip(f"it needs {', '.join(missing)}")
    subprocess.run(["make", "-s", "windows"], cwd=ROOT, check=True)
    name = f"numoe-{__version__}-windows-x64"
    with zipfile.ZipFile(ROOT / "dist" / f"{name}.zip") as archive:
        archive.extractall(parent / "Mes modèles à moi")
    wine = Wine(parent / "Mes modèles à moi" / name)

    # Windows has these two libraries itself.
    shutil.copy(next(BUILD.glob("windows/python-*/ucrtbase.dll")), wine.folder / "python")
    build = [
        "x86_64-w64-mingw32-gcc",
        "-shared",
        "-xc",
        "-",
        "-ladvapi32",
        "-o",
        wine.folder / "python/bcryptprimitives.dll",
    ]
    subprocess.run(build, input=_RANDOM_SOURCE, text=True, check=True)
    subprocess.run(
        ["wine", "winecfg", "-v", "win10"],
        env=wine.env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return wine
