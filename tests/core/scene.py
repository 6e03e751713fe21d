"""A machine that is fed by hand, and whose ledger is checked after every event."""

from tune_headroom.core import events
from tune_headroom.core.decisions import Decision
from tune_headroom.core.machine import Machine
from tune_headroom.core.readings import NodeReading, PoolReading, WorkerReading
from tune_headroom.core.validation import validate
from tune_headroom.units import GiB

ROOM = 8 * GiB


class Scene:
    def __init__(self, **options):
        self.machine, self.now = Machine(**options), 100.0
        self.ledger = self.machine.ledger

    def tell(self, event):
        instructions = self.machine.handle(event, self.now)
        validate(self.ledger, self.now)
        return instructions

    def decide(self, event):
        return [each for each in self.tell(event) if isinstance(each, Decision)]

    def plan(self):
        return self.decide(events.Tick())

    def read(
        self, workers=None, *, node="n", room=ROOM, resources=None, taken=0, pool=None, **more
    ):
        """`taken` is what others than the workers hold."""
        self.now += 0.1
        workers, host = workers or {}, f"{node}/host"
        ours = sum(worker.used[host] for worker in workers.values())
        fields = {"reserve": room // 20, **(pool or {})}
        reading = PoolReading(
            host, "host", "host memory", room, "RAM", room - ours - taken, ours, **fields
        )
        event = events.NodeRead(
            node, resources or {"CPU": 4}, NodeReading((reading,), workers, **more), self.now
        )
        return self.decide(event)


def worker(attempt, used, phase="running", *, node="n", **more):
    sizes = {f"{node}/host": used}
    return {attempt.worker: WorkerReading(attempt.lease, phase, sizes, sizes, **more)}
