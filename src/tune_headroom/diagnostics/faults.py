"""Keeps a fault of ours from ending the sweep, and from going unsaid."""

from collections.abc import Iterator
from contextlib import contextmanager

from tune_headroom.diagnostics.narrator import Narrator
from tune_headroom.errors import HeadroomError
from tune_headroom.faults import describe


class Faults:
    def __init__(self, narrator: Narrator) -> None:
        self._narrator = narrator
        self._said: set[str] = set()

    @contextmanager
    def contained(self, doing: str) -> Iterator[None]:
        """What failed is left undone this time, and is tried again the next."""
        try:
            yield
        except HeadroomError:
            raise
        except Exception as error:
            self.note(doing, error)

    def note(self, doing: str, error: Exception, then: str = "The sweep goes on.") -> None:
        if doing not in self._said:
            self._said.add(doing)
            self._narrator.note(
                "fault",
                f"{doing} failed ({describe(error)}), which may be a bug in tune-headroom. {then}",
            )
