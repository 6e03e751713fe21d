"""Looks at a sweep now and then for what the user should hear of."""

from collections.abc import Mapping

from tune_headroom.config import HeadroomConfig
from tune_headroom.core.decisions import Decision
from tune_headroom.core.planner import Planner
from tune_headroom.core.readings import NodeReading
from tune_headroom.explain import advice
from tune_headroom.explain.narrator import Narrator
from tune_headroom.tune.errors import StalledError
from tune_headroom.tune.fleet import Fleet, Post
from tune_headroom.units import format_seconds

_LOOK_EVERY_S = 1.0
_STALL_S = 5.0
_REPEAT_S = 600.0
_SILENT_S = 10.0


class Watch:
    def __init__(
        self, planner: Planner, fleet: Fleet, narrator: Narrator, config: HeadroomConfig
    ) -> None:
        self._planner = planner
        self._fleet = fleet
        self._narrator = narrator
        self._timeout = config.wait_timeout
        self._looked_at = 0.0
        self._stalled_since: float | None = None
        self._told_at: float | None = None
        self._silent: set[str] = set()

    def look(self, now: float) -> None:
        if now - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at = now
            self._look_for_silence(now)
            self._look_for_stall(now)
            for code, message in advice.on_requests(self._planner):
                self._narrator.once(code, message)

    def _look_for_silence(self, now: float) -> None:
        for post in self._fleet.posts.values():
            waited_for = post.agent is None or now - post.sent_at > _SILENT_S
            if not (waited_for and now - post.heard_at > _SILENT_S):
                self._silent.discard(post.node)
            elif post.node not in self._silent:
                self._silent.add(post.node)
                self._narrator.note(
                    "silent-node",
                    f"no reading from node {post.name} for {format_seconds(now - post.heard_at)}; "
                    "no trial starts there until its agent answers.",
                )

    def _look_for_stall(self, now: float) -> None:
        planner = self._planner
        wait = next(iter(planner.blocked.values()), None)
        if wait is None or any(lease.go for lease in planner.leases()):
            self._stalled_since = self._told_at = None
            return
        self._stalled_since = self._stalled_since or now
        seconds = now - self._stalled_since
        name = self._narrator.names.get(wait.trial, wait.trial)
        message = f"nothing has run for {format_seconds(seconds)}. {name} waits: {wait.reason}."
        if self._timeout is not None and seconds >= self._timeout:
            raise StalledError(f"wait_timeout has passed: {message}")
        if seconds >= _STALL_S and (self._told_at is None or now - self._told_at >= _REPEAT_S):
            self._told_at = now
            self._narrator.note("stall", message)

    def read(self, post: Post, reading: NodeReading) -> None:
        for fault in reading.faults:
            self._narrator.once(f"fault: {fault}", f"on node {post.name}: {fault}")
        for worker in reading.workers.values():
            if worker.greedy and any(worker.peak.get(card) for card in worker.cards or ()):
                self._narrator.once("greedy", f"trials cannot share a card: {worker.greedy}.")

    def decision(self, decision: Decision) -> None:
        if decision.action == "leak":
            name = self._narrator.names.get(decision.trial, decision.trial)
            self._narrator.once(
                "leak",
                f"retired the actor of {name}: {decision.reason}. Something in the "
                "trainable outlives its trial, such as a global cache.",
            )

    def sharing(self, variables: Mapping[str, str]) -> None:
        if variables:
            settings = " and ".join(f"{name}={value}" for name, value in variables.items())
            self._narrator.once(
                "allocators",
                f"trials share cards, so they run with {settings}. Otherwise TensorFlow and JAX "
                "take most of a card up front. Set a variable yourself to override it.",
            )

    def close(self) -> None:
        pass
