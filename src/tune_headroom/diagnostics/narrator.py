"""What a sweep prints: an opening line, what the user must know at once, and a summary."""

from collections import Counter
from collections.abc import Collection

from tune_headroom.core.decisions import Decision
from tune_headroom.core.pool import Pool
from tune_headroom.core.state import Node
from tune_headroom.journal.files import Journal
from tune_headroom.terminal import say
from tune_headroom.units import format_bytes, format_seconds

_UNFIT = {"too_large": "Too large", "crowded_out": "Crowded out", "decline": "Not run"}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_limit(pool: Pool) -> str:
    reading = pool.reading
    if pool.room == reading.cap:
        return f"{format_bytes(pool.room)} of {reading.label}, set by {pool.kind}.limit"
    where = "free on" if pool.kind == "gpu" else "under"
    return f"{format_bytes(max(pool.room, 0))} of {reading.label}, {where} {reading.source}"


class Narrator:
    def __init__(self, journal: Journal, *, enforce: bool) -> None:
        self.too_large: dict[str, Decision] = {}
        self.names: dict[str, str] = {}
        """Of the trials that have not ended, and of those that the summary lists."""
        self._journal = journal
        self._enforce = enforce
        self.opened = False
        self._asides: list[str] = []
        self._said: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._restarted: dict[str, None] = {}
        self._most_at_once = 0
        self._peaks: dict[str, tuple[int, int, str]] = {}

    def once(self, code: str, message: str) -> None:
        if code not in self._said:
            self._said.add(code)
            self.note(code, message)

    def note(self, code: str, message: str) -> None:
        self._journal.write("note", code=code, message=message)
        say(message)

    def aside(self, code: str, message: str) -> None:
        """Said once, as part of the opening line if that is still to come."""
        if self.opened:
            self.once(code, message)
        elif code not in self._said:
            self._said.add(code)
            self._journal.write("note", code=code, message=message)
            self._asides.append(f" Also, {message}")

    def open(self, nodes: Collection[Node], *, with_cards: bool) -> None:
        if self.opened:
            return
        self.opened = True
        largest = max(nodes, key=lambda node: node.host.room)
        limits = describe_limit(largest.host)
        if with_cards and largest.cards:
            card = max(largest.cards.values(), key=lambda card: card.room)
            limits += f"; and {describe_limit(card)}"
            limits += f", the most of {len(largest.cards)} cards" if len(largest.cards) > 1 else ""
        where = f" on the largest of {len(nodes)} nodes" if len(nodes) > 1 else ""
        mode = "" if self._enforce else " Observing only: nothing is held back or recovered."
        say(f"trials{where} may use {limits}.{mode}{''.join(self._asides)}")

    def node(self, node: Node) -> None:
        for pool in node.pools:
            if pool.reading.ours > self._peaks.get(pool.id, (0,))[0]:
                self._peaks[pool.id] = (pool.reading.ours, pool.room, pool.reading.label)

    def running(self, trials: int) -> None:
        self._most_at_once = max(self._most_at_once, trials)

    def decision(self, decision: Decision) -> None:
        self._counts[decision.action] += 1
        name = self.names.get(decision.trial, decision.trial)
        if decision.action in _UNFIT:
            self.too_large[decision.trial] = decision
        if decision.action == "too_large":
            say(f"stopped {name} as too large: {decision.reason}.")
        elif decision.action == "crowded_out":
            say(f"stopped {name} for now: {decision.reason}. It runs again if they leave.")
        elif decision.action == "turn":
            self.once(
                "turn",
                f"held trials go ahead of {name}: {decision.reason}. From here on each trial's "
                "peak is reserved.",
            )
        elif decision.action == "terminate":
            say(f"ending what {name} left behind: {decision.reason}.")

    def requeued(self, verdict: Decision) -> None:
        self._restarted[verdict.trial] = None
        for_memory = verdict.action == "requeue"
        size = f" at {format_bytes(verdict.bytes)}" if verdict.bytes and for_memory else ""
        name, how = (
            self.names.get(verdict.trial, verdict.trial),
            "" if for_memory else ", undisturbed",
        )
        say(f"{name} will run again{how}: {verdict.reason}{size}.")

    def revived(self, trial: str) -> None:
        del self.too_large[trial]
        self.note("revived", f"{self.names[trial]} will run again: there is more room now.")

    def started_over(self, trial: str, reports: int) -> None:
        self.once(
            "no-checkpoint",
            f"{self.names.get(trial, trial)} starts over, and repeats {count(reports, 'report')}. "
            "A Tune checkpoint would have kept its work: pass checkpoint= to tune.report() and "
            "load tune.get_checkpoint(). Lightning's own ModelCheckpoint is not one.",
        )

    def forget(self, trial: str, status: str, *, waited: bool) -> None:
        self._counts[status] += trial not in self.too_large
        self._counts["waited"] += waited
        if trial not in self.too_large and trial not in self._restarted:
            self.names.pop(trial, None)

    def summarise(self, seconds: float) -> None:
        counts = self._counts
        parts = [f"{count(counts['TERMINATED'], 'trial')} ended in {format_seconds(seconds)}"]
        parts.append(f"up to {self._most_at_once} at once")
        for key, text in (
            ("waited", "{} waited for memory"),
            ("hold", "holds: {}"),
            ("pause", "pauses: {}"),
            ("ERROR", "{} failed for other reasons"),
        ):
            parts += [text.format(counts[key])] if counts[key] else []
        lines = [", ".join(parts) + "."]
        for peak, room, label in self._fullest():
            lines.append(f"Peak of {label}: {format_bytes(peak)} of {format_bytes(room)}.")
        if self._restarted:
            names = ", ".join(self.names.get(trial, trial) for trial in self._restarted)
            lines.append(f"Ran again: {names}.")
        for trial, decision in self.too_large.items():
            verdict = _UNFIT[decision.action]
            lines.append(f"{verdict}: {self.names.get(trial, trial)}: {decision.reason}.")
        self._journal.write("summary", lines=lines)
        say("\n  ".join([*lines, f"Journal: {self._journal.location}"]))

    def _fullest(self) -> list[tuple[int, int, str]]:
        """The fullest host, and the fullest card."""
        by_kind = {}
        for peak in sorted(self._peaks.values(), key=lambda peak: peak[0] / max(peak[1], 1)):
            by_kind[peak[2].startswith("GPU")] = peak
        return [by_kind[kind] for kind in sorted(by_kind)]
