"""Builds what a comparison needs, once, in one folder: the peer, which is llama.cpp, and the model files."""

import hashlib
import json
import re
import sys
from pathlib import Path

from benchmarks.commands import output_of, print_progress

HERE = Path(__file__).resolve().parent
DEFAULT_FOLDER = HERE.parent / "build" / "bench"
PEER = "llama-cpp-python==0.3.38"
PEER_FLAGS = {
    "native": "-DGGML_NATIVE=ON",
    "avx2": "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON",
}


def cpu_tag() -> str:
    """Names this CPU's features, since a native build suits only the CPU that made it."""
    features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
    return hashlib.sha256(str(features).encode()).hexdigest()[:8]


class Artifacts:
    def __init__(self, folder: Path, peer_build: str, peer_python: Path | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.peer_python = peer_python or self._build_peer(peer_build)

    def model(self, name: str) -> Path:
        """Writes the model if it is not there yet. Its name is granite-TYPE, SHAPE-LAYERS or SHAPE-LAYERS-TYPE.

        smolvlm-text is a language model, and smolvlm-TYPE is its image encoder.
        """
        path = self._folder / f"{name}.gguf"
        if path.exists():
            return path
        partial = path.with_suffix(".partial")
        command = self._command_to_write(name, partial)
        print_progress(f"Writing {path}")
        output_of(*command)
        return partial.rename(path)

    def limits(self, threads: int) -> dict[str, float]:
        """Measures the machine's memory bandwidth and int8 rate afresh, with limits.c."""
        program = self._folder / "limits"
        output_of("cc", "-O2", "-march=native", "-fopenmp", HERE / "limits.c", "-o", program)
        limits: dict[str, float] = json.loads(output_of(program, OMP_PROC_BIND="true", OMP_NUM_THREADS=str(threads)))
        return limits

    def _command_to_write(self, name: str, target: Path) -> tuple[object, ...]:
        """A quantised model needs its source, which is written first."""
        make = (sys.executable, "-m", "benchmarks.make_models")
        quantize = (self.peer_python, HERE / "quantize.py")
        family, _, variant = name.partition("-")
        if family == "smolvlm":
            return (sys.executable, "-m", "benchmarks.make_smolvlm", variant, target)
        if "-" in variant:
            source, _, kind = name.rpartition("-")
            return (*quantize, self.model(source), target, kind)
        if family != "granite":
            return (*make, family, target, variant)
        if variant == "bf16":
            return (*make, "granite", target)
        return (*quantize, self.model("granite-bf16"), target, variant)

    def _build_peer(self, build: str) -> Path:
        folder = self._folder / f"peer-{build}-{cpu_tag()}"
        stamp = folder / "built"
        if not stamp.exists() or stamp.read_text() != PEER:
            print_progress(f"Compiling llama.cpp in {folder}, which takes some minutes")
            output_of(sys.executable, "-m", "venv", folder)
            install = (
                folder / "bin/pip",
                "install",
                "--force-reinstall",
                "--no-cache-dir",
                "--no-binary",
                "llama-cpp-python",
                PEER,
            )
            output_of(*install, CMAKE_ARGS=PEER_FLAGS[build], CPATH=str(HERE / "include"))
            stamp.write_text(PEER)
        return folder / "bin/python"
