"""Reads the small text files under /proc and /sys."""

from pathlib import Path

ROOT = Path("/")  # Tests give a folder that imitates another machine instead.


def read_value(path: Path) -> str:
    """Returns an empty text for a missing file, since kernels and containers differ in which files they show."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
