"""Prints the README's chart, from docs/performance.md: `python -m benchmarks.chart > docs/speed.svg`."""

import re
from pathlib import Path

_FIGURES = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
_ROW = re.compile(r"(?m)^\| (\S+) \| 0 \|.*?\*\*([\d.]+)x\*\*.*?\*\*([\d.]+)x\*\*")  # A model, with no context.
_PROMPT_COLOUR = "#2f6fb5"
_GENERATION_COLOUR = "#d9822b"

# Sizes are in pixels.
_LEFT = 130
_TOP = 34
_LONGEST_BAR = 560
_BAR_HEIGHT = 14
_ROW_HEIGHT = 3 * _BAR_HEIGHT


def chart() -> str:
    rows = _ROW.findall(_FIGURES.read_text())
    best_prompt = max(float(prompt) for _, prompt, _ in rows)
    peer_length = _LONGEST_BAR / best_prompt  # This is the length of a bar that is as fast as llama.cpp.
    width = _LEFT + _LONGEST_BAR + 60
    height = _TOP + _ROW_HEIGHT * len(rows) + 16
    attributes = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{_LEFT}" y="20" fill="{_PROMPT_COLOUR}" font-weight="bold">Prompt</text>',
        f'<text x="{_LEFT + 70}" y="20" fill="{_GENERATION_COLOUR}" font-weight="bold">Generation</text>',
    ]
    for index, (name, prompt, generation) in enumerate(rows):
        top = _TOP + _ROW_HEIGHT * index
        lines.append(f'<text x="{_LEFT - 8}" y="{top + _BAR_HEIGHT + 4}" text-anchor="end">{name}</text>')
        lines += _bar(top, float(prompt), peer_length, _PROMPT_COLOUR)
        lines += _bar(top + _BAR_HEIGHT, float(generation), peer_length, _GENERATION_COLOUR)
    peer_x = round(_LEFT + peer_length)
    lines.append(f'<path d="M{peer_x} {_TOP - 4}V{height - 22}" stroke="black" stroke-dasharray="3"/>')
    lines.append(f'<text x="{peer_x}" y="{height - 8}" text-anchor="middle">llama.cpp</text>')
    lines.append("</svg>\n")
    return "\n".join(lines)


def _bar(top: int, ratio: float, peer_length: float, colour: str) -> list[str]:
    length = peer_length * ratio
    return [
        f'<rect x="{_LEFT}" y="{top}" width="{length:.0f}" height="{_BAR_HEIGHT - 1}" fill="{colour}"/>',
        f'<text x="{_LEFT + length + 5:.0f}" y="{top + _BAR_HEIGHT - 3}">{ratio:.2f}x</text>',
    ]


if __name__ == "__main__":
    print(chart(), end="")
