"""What a sweep says as it runs: an opening line, and what the user must know at once."""

import logging
from collections.abc import Collection

from tune_headroom.core.decisions import Decision
from tune_headroom.core.pool import Pool
from tune_headroom.core.state import Node
from tune_headroom.journal.files import Journal
from tune_headroom.terminal import say
from tune_headroom.units import count as count
from tune_headroom.units import format_apart, format_bytes

_UNFIT = ("too_large", "crowded_out", "decline")
_NEEDS_NOBODY = (
    *(
        "opening",
        "warm-start",
        "allocators",
        "requeue",
        "rerun",
        "revived",
        "turn",
        "terminate",
        "no-checkpoint",
    ),
    *("cap", "gpu-fraction", "long-choice"),
)
_LEVELS = {"stall": logging.ERROR, **dict.fromkeys(_NEEDS_NOBODY, logging.INFO)}
"""By a message's code. Any other is a warning."""


def describe_limit(pool: Pool) -> str:
    reading = pool.reading
    if pool.room == reading.cap:
        return f"{format_bytes(pool.room)} of {reading.label}, set by {pool.kind}.limit"
    where = "free on" if pool.kind == "gpu" else "under"
    return f"{format_bytes(max(pool.room, 0))} of {reading.label}, {where} {reading.source}"


def _say(code: str, message: str) -> None:
    say(message, _LEVELS.get(code, logging.WARNING), code)


class Narrator:
    def __init__(self, journal: Journal, *, enforce: bool) -> None:
        self.too_large: dict[str, Decision] = {}
        self.names: dict[str, str] = {}
        """Of the trials that have not ended, or may yet be revived."""
        self.opened = False
        self._journal = journal
        self._enforce = enforce
        self._asides: list[str] = []
        self._said: set[str] = set()
        self._caps: dict[str, tuple[int, int]] = {}
        """By host: the user's limit, and what shared libraries have left of it."""

    def once(self, code: str, message: str) -> None:
        if code not in self._said:
            self._said.add(code)
            self.note(code, message)

    def note(self, code: str, message: str) -> None:
        self._journal.write("note", code=code, message=message)
        _say(code, message)

    def aside(self, code: str, message: str) -> None:
        """Said once, as part of the opening line if that is still to come."""
        if self.opened:
            self.once(code, message)
        elif code not in self._said:
            self._said.add(code)
            self._journal.write("note", code=code, message=message)
            self._asides.append(f" {message[0].upper()}{message[1:]}")

    def open(self, nodes: Collection[Node], *, with_cards: bool) -> None:
        self.opened = True
        largest = max(nodes, key=lambda node: node.host.room)
        limits = describe_limit(largest.host)
        if with_cards and largest.cards:
            card = max(largest.cards.values(), key=lambda card: card.room)
            limits += f"; and {describe_limit(card)}"
            limits += f", the most of {len(largest.cards)} cards" if len(largest.cards) > 1 else ""
        where = f" on the largest of {len(nodes)} nodes" if len(nodes) > 1 else ""
        mode = "" if self._enforce else " Observing only: nothing is held back or recovered."
        _say("opening", f"trials{where} may use {limits}.{mode}{''.join(self._asides)}")

    def node(self, node: Node) -> None:
        if (cap := node.host.reading.cap) is not None:
            self._caps[node.host.id] = (self._caps.get(node.host.id, (cap,))[0], cap)
        for pool in node.pools:
            if not self._enforce and pool.reading.ours > pool.room:
                held, _ = format_apart(pool.reading.ours, pool.room)
                self.once(
                    "limit-passed",
                    f"trials hold {held}, and may use {describe_limit(pool)}. Enforcing would "
                    "have kept them within that.",
                )

    def _name(self, trial: str) -> str:
        return self.names.get(trial, trial)

    def decision(self, decision: Decision) -> None:
        action, name, reason = decision.action, self._name(decision.trial), decision.reason
        if action in _UNFIT:
            self.too_large[decision.trial] = decision
        if action == "too_large":
            whole, left = self._caps.get(decision.pool or "", (0, 0))
            if left < whole and reason.endswith("host.limit"):
                reason += f" of {format_bytes(whole)}, beside the libraries that trials share"
            _say(action, f"stopped {name} as too large: {reason}.")
        elif action == "crowded_out":
            _say(action, f"stopped {name} for now: {reason}. It runs again if they leave.")
        elif action == "decline":
            self.once(action, f"{name} is not run: {reason}. The report lists any others.")
        elif action == "turn":
            self.once(
                action,
                f"held trials go ahead of {name}: {reason}. From here on each trial's peak is "
                "reserved.",
            )
        elif action == "terminate":
            _say(action, f"ending what {name} left behind: {reason}.")

    def requeued(self, verdict: Decision) -> None:
        for_memory = verdict.action == "requeue"
        how = "" if for_memory else ", undisturbed"
        size = f" It needs at least {format_bytes(verdict.bytes)}." * (verdict.bytes > 0)
        again = f"{self._name(verdict.trial)} will run again{how}: {verdict.reason}."
        _say(verdict.action, again + size * for_memory)

    def revived(self, trial: str) -> None:
        del self.too_large[trial]
        self.note("revived", f"{self.names[trial]} will run again: there is more room now.")

    def started_over(self, trial: str, reports: int, *, is_class: bool, saves: bool) -> None:
        if is_class:
            remedy = "give its class save_checkpoint and load_checkpoint"
        elif saves:
            remedy = "have it load tune.get_checkpoint() before its first report"
        else:
            remedy = (
                "pass checkpoint= to tune.report() and load tune.get_checkpoint(). Lightning's own "
                "ModelCheckpoint is not a Tune checkpoint"
            )
        self.once(
            "no-checkpoint",
            f"{self._name(trial)} starts over, and repeats {count(reports, 'report')}. To keep a "
            f"trial's work, {remedy}.",
        )

    def forget(self, trial: str) -> None:
        if trial not in self.too_large:
            self.names.pop(trial, None)
