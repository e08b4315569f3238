"""Writes amounts for people to read."""

_MIB = 1 << 20
_GIB = 1 << 30


def size_text(byte_count: int) -> str:
    if byte_count >= _GIB:
        return f"{byte_count / _GIB:.2f} GiB"
    mebibytes = round(byte_count / _MIB)
    if byte_count > 0:
        mebibytes = max(mebibytes, 1)  # Only nothing at all reads as 0 MiB.
    return f"{mebibytes} MiB"
