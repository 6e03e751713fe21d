"""Sizes as people write them, and what a pool's limit and reserve come to. Needs no pydantic."""

import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

from tune_headroom.units import MiB

_BINARY = {f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)}
_DECIMAL = {f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)}
_SPELLINGS = {
    "b": 1,
    **{name.lower(): unit for name, unit in _DECIMAL.items()},
    **{name.lower()[:end]: unit for name, unit in _BINARY.items() for end in (1, 2, 3)},
}
_NUMBER = r"[+-]?(?:[0-9][0-9_]{0,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[+-]?[0-9]{1,3})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(%|[a-z]*)")
_EXAMPLES = "write it like 2GiB, 512MiB, 2GB or 10%"

# Any smaller number without a unit is more likely to mean gigabytes or megabytes.
LEAST_BARE_BYTES = MiB
_MOST_BYTES = 2**63


@dataclass(frozen=True)
class Size:
    """A `count` of bytes, or a `share` of some total. Build one with `parse`."""

    count: int = 0
    share: float | None = None

    @classmethod
    def parse(cls, value: object) -> "Size":
        """Read "2GiB", "2 Gi", "2g", "2GB", "10%", 0.1 or a count of bytes.

        A ValueError says what is wrong with the value and what to write instead.
        """
        if isinstance(value, Size):
            return value
        text = str(value).strip().lower() if isinstance(value, str | Real) else ""
        if re.search("[0-9],[0-9]", text):
            raise ValueError("has a comma; write decimals with a point, and no separators: 1.5GiB")
        match = _SIZE.fullmatch(text)
        if not match:
            raise ValueError(f"is not a size; {_EXAMPLES}")
        number, unit = Decimal(match[1]), match[2]
        if number < 0:
            raise ValueError(f"is negative; {_EXAMPLES}")
        if unit == "%":
            if number > 100:
                raise ValueError("is more than the whole; write at most 100%, or a size like 2GiB")
            return cls._of_share(number / 100)
        if not unit and number < 1:
            return cls._of_share(number)
        if not unit and number < LEAST_BARE_BYTES:
            raise ValueError(f"has no unit; write {_likely_meanings(number)}")
        if unit and unit not in _SPELLINGS:
            raise ValueError(f"has an unknown unit; use B, {', '.join(_BINARY | _DECIMAL)} or %")
        if number >= _MOST_BYTES // _SPELLINGS.get(unit, 1):
            raise ValueError(f"is larger than any memory; {_EXAMPLES}")
        return cls(count=int(number * _SPELLINGS.get(unit, 1)))

    @classmethod
    def _of_share(cls, share: Decimal) -> "Size":
        return cls(share=float(share) or None)

    def resolve(self, total: int) -> int:
        """The bytes that this comes to, where 100% is `total`."""
        return self.count if self.share is None else round(total * self.share)

    def __str__(self) -> str:
        if self.share is not None:
            return f"{(Decimal(str(self.share)) * 100).normalize():f}%"
        exact = [
            f"{(Decimal(self.count) / unit).normalize():f}{name}"
            for name, unit in reversed((_DECIMAL | _BINARY).items())
            if self.count >= unit and self.count * 100 % unit == 0
        ]
        return min([*exact, f"{self.count}B"], key=len)


def _likely_meanings(number: Decimal) -> str:
    if number == 1:
        return "1GiB or 100%"
    return f"{number:f}GiB or {number:f}{'%' if number <= 100 else 'MiB'}"


@dataclass(frozen=True)
class PoolRule:
    """The user's limit and reserve for one kind of pool: host memory, or each card."""

    limit: Size | None = None
    reserve: Size | None = None

    def limit_bytes(self, total: int) -> int | None:
        """The most that the sweep's trials may hold in a pool of `total` bytes."""
        return None if self.limit is None else self.limit.resolve(total)

    def reserve_bytes(self, room: int, *, in_cgroup: bool = False) -> int:
        """What to keep free of the `room` that the sweep has.

        Before the kernel kills at a cgroup's limit it drops the pages of programs' code, and then
        everything crawls, the guard included. So more is kept where that limit is the nearest.
        """
        room = max(room, 0)
        if self.reserve is not None:
            return self.reserve.resolve(room)
        floor = min(384 * MiB, room // 5) if in_cgroup else min(64 * MiB, room // 8)
        return max(room // 20, floor)
