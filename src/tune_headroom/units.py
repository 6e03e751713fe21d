"""Byte and time figures as people read them."""

KiB = 2**10
MiB = 2**20
GiB = 2**30
TiB = 2**40


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_bytes(count: float) -> str:
    for name, unit in (("TiB", TiB), ("GiB", GiB)):
        if abs(count) >= unit:
            return f"{count / unit:.2f} {name}"
    for name, unit in (("MiB", MiB), ("KiB", KiB)):
        if abs(count) >= unit:
            return f"{count / unit:.0f} {name}"
    return f"{count:.0f} B"


def format_apart(first: int, second: int) -> tuple[str, str]:
    """Two sizes, in a unit fine enough to tell them apart."""
    texts = format_bytes(first), format_bytes(second)
    for name, unit in (("MiB", MiB), ("KiB", KiB), ("B", 1)):
        if texts[0] == texts[1] and first != second:
            texts = f"{first // unit} {name}", f"{second // unit} {name}"
    return texts


def format_seconds(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.{int(seconds < 597)}f} min"
    return f"{seconds:.{int(0 < seconds < 0.95)}f} s"
