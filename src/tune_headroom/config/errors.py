"""What is wrong with a config, where, and how to put it right."""

import reprlib
from dataclasses import dataclass

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60
_brief.maxlevel = 2


def quote(value: object) -> str:
    """A user's value, short and free of control characters."""
    return _brief.repr(value)


@dataclass(frozen=True)
class Problem:
    """One mistake. `keys` leads to the setting, such as ("host", "limit")."""

    text: str
    keys: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}" if self.line else self.file
        setting = ".".join(key if key.isidentifier() else quote(key) for key in self.keys)
        return ": ".join(filter(None, (place, setting, self.text)))


class ConfigError(ValueError):
    """The settings cannot be used. The message has a line for each of `problems`."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))
