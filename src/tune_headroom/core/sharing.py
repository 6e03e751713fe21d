"""How many trials a card runs to advantage, by their step rates in more and in less company."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tune_headroom.core.readings import CardUse

_KEPT_TRIALS = 64
_KEPT_S = 600.0
"""After a trial has left. Others may share better or worse, and finding out takes seconds."""
_FEWEST_STEPS = 2
_FIRM_S = 5.0
"""A crowd is judged only after so long, since others' start-ups slow it for a while."""
_CLEARLY_MORE = 1.5


def _is_at_work(use: CardUse) -> bool:
    """One that has parked leaves the card to the others at once, long before it counts as held."""
    return use.stepping and not (use.waits or (use.asked and use.between_steps))


class Sharing:
    def __init__(self, tolerated_loss: float) -> None:
        self.most_trials: int | None = None
        self.useful: int | None = None
        """The same once it has been borne out, and is no longer just being tried."""
        self._loss = tolerated_loss
        self._paces: dict[int, dict[int, tuple[int, float]]] = {}
        """By lease, and by how many were stepping: its steps, and their seconds."""
        self._marks: dict[int, tuple[CardUse, bool]] = {}
        """Each trial's last step, and whether it ended in the present company."""
        self._seen_at: dict[int, float] = {}
        self._judged_at = -math.inf

    def note(self, now: float, uses: Mapping[int, CardUse]) -> None:
        stepping = {lease: use for lease, use in uses.items() if _is_at_work(use)}
        self._seen_at |= dict.fromkeys(uses, now)
        if stepping.keys() != self._marks.keys():
            self._marks = {lease: (use, False) for lease, use in stepping.items()}
        for lease, use in stepping.items():
            last, counts = self._marks[lease]
            if use.steps == last.steps:
                continue
            self._marks[lease] = (use, True)
            if counts:
                paces = self._paces.setdefault(lease, {})
                steps, seconds = paces.get(len(stepping), (0, 0.0))
                more = use.stepped_at - last.stepped_at
                paces[len(stepping)] = (steps + use.steps - last.steps, seconds + more)
        if now - self._judged_at >= _FIRM_S / 5:
            latest = sorted(self._seen_at.items(), key=lambda item: item[1])[-_KEPT_TRIALS:]
            self._seen_at = {lease: at for lease, at in latest if now - at < _KEPT_S}
            self._paces = {n: paces for n, paces in self._paces.items() if n in self._seen_at}
            firm = self._firm_companies()
            seen = self._paces_beside(max(firm, default=0))
            self._judged_at, self.most_trials = now, self._judge(seen, firm)
            self.useful = self.most_trials if self.most_trials in firm & seen.keys() else None

    def _firm_companies(self) -> set[int]:
        seconds: dict[int, float] = defaultdict(float)
        for paces in self._paces.values():
            for count, (_, spent) in paces.items():
                seconds[count] += spent / count
        return {count for count, spent in seconds.items() if spent >= _FIRM_S}

    def _judge(self, paces: Mapping[int, float], firm: set[int]) -> int | None:
        """The smallest company that does about as much as the best, if a larger one was tried."""
        crowd, fewest = max(firm, default=0), min(paces, default=0)
        enough = (1 - self._loss) * max((n * paces[n] for n in firm & paces.keys()), default=0.0)
        # A brief look may be lucky, or slowed by others' start-ups. The fewest set the hope.
        paces = {n: pace for n, pace in paces.items() if n in firm or n == fewest}
        # Where the fewest that were seen did as much, one alone may do more.
        pace = math.inf if fewest * paces.get(fewest, 0.0) >= enough else 0.0
        for count in range(1, int(crowd / _CLEARLY_MORE) + 1):
            # One that has not been seen is hoped to be as quick as the last, and so gets its try.
            pace = paces.get(count, pace)
            if count * pace >= enough > 0:
                return count
        return None

    def _paces_beside(self, crowd: int) -> dict[int, float]:
        """By company, how much quicker the same trials were than in a `crowd`."""
        sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for paces in (paces for paces in self._paces.values() if crowd in paces):
            many, long = paces[crowd]
            for count, (steps, seconds) in paces.items():
                if count <= crowd and (weight := min(steps, many)) >= _FEWEST_STEPS and seconds:
                    sums[count][0] += weight * steps / seconds * long / many
                    sums[count][1] += weight
        return {count: total / weight for count, (total, weight) in sums.items()}
