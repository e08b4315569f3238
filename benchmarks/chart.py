"""Prints the README's chart, from docs/performance.md: `python -m benchmarks.chart > docs/speed.svg`."""

import re
from pathlib import Path

_FIGURES = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
_ROW = re.compile(r"(?m)^\| (\S+) \| 0 \|.*?\*\*([\d.]+)x\*\*.*?\*\*([\d.]+)x\*\*")
_LEFT, _TOP, _UNIT, _BAR = 130, 34, 100, 14  # pixels; _UNIT is llama.cpp's speed
_SERIES = (("Prompt", "#2f6fb5"), ("Generation", "#d9822b"))


def chart() -> str:
    rows = [(name, float(prompt), float(tokens)) for name, prompt, tokens in _ROW.findall(_FIGURES.read_text())]
    width, height = round(_LEFT + _UNIT * max(row[1] for row in rows) + 60), _TOP + 3 * _BAR * len(rows) + 16
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (title, colour) in enumerate(_SERIES):
        parts.append(f'<text x="{_LEFT + 70 * index}" y="20" fill="{colour}" font-weight="bold">{title}</text>')
    for number, (name, *ratios) in enumerate(rows):
        top = _TOP + 3 * _BAR * number
        parts.append(f'<text x="{_LEFT - 8}" y="{top + _BAR + 4}" text-anchor="end">{name}</text>')
        for y, ratio, (_, colour) in zip((top, top + _BAR), ratios, _SERIES, strict=True):
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_UNIT * ratio:.0f}" height="{_BAR - 1}" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + _UNIT * ratio + 5:.0f}" y="{y + _BAR - 3}">{ratio:.2f}x</text>')
    parts.append(f'<path d="M{_LEFT + _UNIT} {_TOP - 4}V{height - 22}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{_LEFT + _UNIT}" y="{height - 8}" text-anchor="middle">llama.cpp</text>')
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    print(chart(), end="")
