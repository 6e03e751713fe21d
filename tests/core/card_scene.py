"""A node with cards of 8 GiB, on which a test says what each worker holds."""

from tests.core.scene import Scene
from tune_headroom.core import events
from tune_headroom.core.holder import Holder
from tune_headroom.core.readings import NodeReading, PoolReading, WorkerReading
from tune_headroom.core.state import Demand
from tune_headroom.units import GiB, MiB

CARD = 8 * GiB
ACTOR = 128 * MiB


def on(sizes):
    return {f"n/{card}": int(gib * GiB) for card, gib in sizes.items()}


class CardScene(Scene):
    def __init__(self, cards, gpus, **options):
        super().__init__(**options)
        self.cards, self.workers, self.outsiders, self.decisions = cards, {}, {}, []
        self.demand = Demand((("CPU", 1.0), *([("GPU", gpus)] if gpus else [])))

    def queue(self, *trials):
        for trial in trials:
            self.tell(events.Queued(trial, {}, self.demand, {"host": 2 * ACTOR}))
        self.step()

    def outsider(self, card, gib, **more):
        size = int(gib * GiB)
        self.outsiders[card] = Holder("colleague", 7, size, size, **more)

    def step(self, seconds=0.1):
        self.now += seconds
        pools = [self._pool("host", 64 * GiB), *(self._pool(n, CARD) for n in range(self.cards))]
        reading = NodeReading(tuple(pools), dict(self.workers))
        self.tell(events.NodeRead("n", {"CPU": 16, "GPU": self.cards}, reading, self.now))
        self.decisions += self.plan()

    def _pool(self, name, size):
        ours = sum(worker.used.get(f"n/{name}", 0) for worker in self.workers.values())
        holders = (self.outsiders[name],) if name in self.outsiders else ()
        free = size - ours - sum(holder.used for holder in holders)
        kind, label = ("host", "host memory") if name == "host" else ("gpu", f"GPU {name}")
        return PoolReading(
            f"n/{name}", kind, label, size, "F1", free, ours, size // 20,
            outsiders=holders, card=str(name),
        )  # fmt: skip

    def holds(self, trial, sizes, *, picked=(), nested=None, kept=None):
        """GiB by card. It has the cards that were planned, too."""
        attempt = self.ledger.attempt(trial)
        used = {"n/host": ACTOR, **on(sizes)}
        cards = tuple(dict.fromkeys([*(card.id for card in attempt.given), *on(sizes)]))
        self.workers[attempt.worker] = WorkerReading(
            attempt.lease, "running", used, used, ACTOR, cards=cards, kept=on(kept or {}),
            picked=tuple(f"n/{card}" for card in picked),
            nested={} if nested is None else dict.fromkeys(on(sizes), nested),
            numbered=tuple(card.id for card in attempt.given),
        )  # fmt: skip
        self.step()

    def finish(self, trial, *, keep=False):
        attempt = self.ledger.attempt(trial)
        for second in (1, 2, 3):
            self.tell(events.Reported(trial, second, {}))
        self.tell(events.Ended(trial, "complete"))
        self.tell(events.Forgotten(trial))
        if keep:
            self.tell(events.ActorFreed(attempt))
        else:
            del self.workers[attempt.worker]

    def taught(self, sizes, **how):
        """Enough trials have run that sizes are sure."""
        for trial in map(str, range(8)):
            self.queue(trial)
            self.holds(trial, sizes, **how)
            self.finish(trial)
        return self

    def fail(self, trial, error):
        worker = self.ledger.attempt(trial).worker
        decisions = self.decide(events.Failed(trial, error, "raised"))
        self.workers.pop(worker, None)
        self.decisions += decisions
        return decisions[0] if decisions else None

    @property
    def running(self):
        """The cards of each trial that has been admitted."""
        return {
            attempt.ticket.trial: [int(card.reading.card) for card in attempt.cards]
            for attempt in self.ledger.nodes["n"].admitted
        }

    @property
    def wait(self):
        return self.ledger.nodes["n"].wait.reason
