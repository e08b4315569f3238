"""Amounts, for people."""


def size_text(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{max(min(count, 1), round(count / 2**20))} MiB"
