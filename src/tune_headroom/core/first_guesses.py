"""What an earlier sweep suggests of this one's trials.

Its sizes are no evidence here, as the data or the code may have changed. They become hints, whose
scale the first measurement corrects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tune_headroom.core.events import Recalled
from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import KINDS, Kind
from tune_headroom.estimate import LearnedEstimator, Settings

_KEPT_COURSES = 2
"""So few that this sweep's own trials soon outvote them."""


class FirstGuesses:
    def __init__(self, earlier: Sequence[Recalled], policy: Policy) -> None:
        self._earlier = earlier
        self._risks = {"host": policy.host.risk, "gpu": policy.card.risk}
        self._fits = {kind: LearnedEstimator() for kind in KINDS}
        for trial in earlier:
            for kind, (size, exact) in trial.lesson.sizes.items():
                self._fits[kind].add(trial.trial, trial.settings)
                self._fits[kind].observe(trial.trial, size, exact=exact)

    def __bool__(self) -> bool:
        return any(fit.evidence for fit in self._fits.values())

    def hints(self, settings: Settings) -> dict[Kind, int]:
        hints = {}
        for kind, fit in self._fits.items():
            fit.add("", settings)
            if (size := fit.predict("")) is not None:
                hints[kind] = int(min(size.upper(self._risks[kind]), 2**62))
        return hints

    def courses(self) -> Iterator[Recalled]:
        """How trials grow and how long they take, without their sizes."""
        whole = [trial for trial in self._earlier if any(trial.lesson.curves.values())]
        for trial in whole[-_KEPT_COURSES:]:
            yield replace(trial, lesson=replace(trial.lesson, sizes={}))
