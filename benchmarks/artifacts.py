"""Builds what a comparison needs, once, in one folder: the peer, the model files and the limits."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEER = "llama-cpp-python==0.3.38"
PEER_FLAGS = {
    "native": "-DGGML_NATIVE=ON",
    "avx2": "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON",
}


def output_of(*command: object, **env: str) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, env=os.environ | env, capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cpu_tag() -> str:
    """Names this CPU's features, since a native build suits only the CPU that made it."""
    features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
    return hashlib.sha256(str(features).encode()).hexdigest()[:8]


class Workshop:
    def __init__(self, folder: Path, peer_build: str, peer_python: Path | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.peer_python = peer_python or self._build_peer(peer_build)

    def model(self, name: str) -> Path:
        """granite-TYPE, SHAPE-LAYERS, or SHAPE-LAYERS-TYPE."""
        path, (family, _, variant) = self._folder / f"{name}.gguf", name.partition("-")
        if path.exists():
            return path
        partial = path.with_suffix(".partial")
        command: Sequence[object]
        if "-" in variant:
            source, _, kind = name.rpartition("-")
            command = (self.peer_python, HERE / "quantize.py", self.model(source), partial, kind)
        elif family != "granite":
            command = (sys.executable, "-m", "benchmarks.make_models", family, partial, variant)
        elif variant == "bf16":
            command = (sys.executable, "-m", "benchmarks.make_models", "granite", partial)
        else:
            command = (self.peer_python, HERE / "quantize.py", self.model("granite-bf16"), partial, variant)
        say(f"Writing {path}")
        output_of(*command)
        return partial.rename(path)

    def limits(self, threads: int) -> dict[str, float]:
        program = self._folder / "limits"
        output_of("cc", "-O2", "-march=native", "-fopenmp", HERE / "limits.c", "-o", program)
        limits: dict[str, float] = json.loads(output_of(program, OMP_PROC_BIND="true", OMP_NUM_THREADS=str(threads)))
        return limits

    def _build_peer(self, build: str) -> Path:
        folder = self._folder / f"peer-{build}-{cpu_tag()}"
        if not (folder / "built").exists():
            say(f"Compiling llama.cpp in {folder}, which takes some minutes")
            output_of(sys.executable, "-m", "venv", folder)
            install = (folder / "bin/pip", "install", "--no-cache-dir", "--no-binary", "llama-cpp-python", PEER)
            output_of(*install, CMAKE_ARGS=f"{PEER_FLAGS[build]} -DLLAVA_BUILD=OFF", CPATH=str(HERE / "include"))
            (folder / "built").touch()
        return folder / "bin/python"
