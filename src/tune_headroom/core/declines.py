"""Which trials are not run at all, since they could only prove too large.

One trial's failure may be its own, as when it diverges. So it condemns its exact repeats, and
other configs only where the sizes of finished trials point the same way.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tune_headroom.core.decisions import Decision
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import LARGER
from tune_headroom.core.readings import KINDS, Kind
from tune_headroom.core.state import Ticket
from tune_headroom.estimate import Estimate, LearnedEstimator, Settings
from tune_headroom.units import format_bytes

_KEPT_WITNESSES = 32
_KEPT_FINISHED = 200


class _Witness(NamedTuple):
    """A trial that proved too large."""

    trial: str
    identity: str
    kind: Kind
    beyond: int
    """It might fit in a pool of this size."""


class _Fit:
    """Sizes by config, from finished trials alone. It costs nothing until it is asked."""

    def __init__(self) -> None:
        self.estimator = LearnedEstimator()
        self.unseen: deque[tuple[Settings, int]] = deque(maxlen=_KEPT_FINISHED)
        self.largest = 0

    def predict(self, trials: Sequence[str]) -> list[Estimate | None]:
        while self.unseen:
            settings, size = self.unseen.popleft()
            self.estimator.add("finished", settings)
            self.estimator.observe("finished", size, exact=True)
            self.estimator.retire("finished")
        return self.estimator.predict_many(trials)


class Declines:
    def __init__(self, policy: Policy) -> None:
        self.witnesses: deque[_Witness] = deque(maxlen=_KEPT_WITNESSES)
        self._policy = policy
        self._fits = {kind: _Fit() for kind in KINDS}
        self._finished: set[str] = set()

    def finished(self, ticket: Ticket, sizes: Mapping[Kind, int]) -> None:
        self._finished.add(ticket.identity)
        for kind, size in sizes.items():
            fit = self._fits[kind]
            fit.unseen.append((ticket.settings, size))
            fit.largest = max(fit.largest, size)

    def too_large(self, ticket: Ticket, kind: Kind, bound: int, ceiling: int) -> None:
        beyond = max(bound, int(LARGER * ceiling))
        self.witnesses.append(_Witness(ticket.trial, ticket.identity, kind, beyond))
        self._fits[kind].estimator.add(f"witness/{ticket.trial}", ticket.settings)

    def forget(self, trial: str) -> None:
        for fit in self._fits.values():
            fit.estimator.retire(trial)

    def among(self, queue: Sequence[Ticket], ceiling: Mapping[Kind, int]) -> list[Decision]:
        untried = [
            ticket
            for ticket in queue
            if not (ticket.record.failures or ticket.iteration or ticket.identity in self._finished)
        ]
        found = {d.trial: d for kind in KINDS for d in self._of_kind(untried, kind, ceiling[kind])}
        return list(found.values())

    def _of_kind(self, tickets: Sequence[Ticket], kind: Kind, ceiling: int) -> Iterator[Decision]:
        # A larger pool may have come since.
        witnesses = [w for w in self.witnesses if w.kind == kind and ceiling < w.beyond]
        if not witnesses:
            return
        fit, keys = self._fits[kind], [f"witness/{witness.trial}" for witness in witnesses]
        for ticket in tickets:
            fit.estimator.add(ticket.trial, ticket.settings)
        foreseen = [
            key
            for key, size in zip(keys, fit.predict(keys), strict=True)
            if size is not None and size.median * LARGER > ceiling
        ]
        repeats = {witness.identity: witness.trial for witness in witnesses}
        for ticket, size in zip(tickets, fit.predict([t.trial for t in tickets]), strict=True):
            if twin := repeats.get(ticket.identity):
                reason = f"it has the same config as {twin}, which was too large"
                yield Decision("decline", ticket.trial, reason, ceiling)
            elif (
                foreseen
                and size
                and size.lower(self._policy.decline_risk) > max(ceiling, fit.largest)
            ):
                reason = (
                    f"by the {fit.estimator.evidence} trials that have finished it needs about "
                    f"{format_bytes(size.median)}, and none can have over {format_bytes(ceiling)}"
                )
                yield Decision("decline", ticket.trial, reason, ceiling)
