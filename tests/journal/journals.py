"""Made-up journals, for tests of what reads them."""

import heapq
import json
import random
from pathlib import Path

from tune_headroom.journal.history import History
from tune_headroom.units import GiB, MiB

FORMAT_1 = Path(__file__).with_name("format_1")
"""Frozen: every later release must read these files as they are."""
MARKUP = '</script><img src=x onerror="document.title=1"><a href="#x">[bold]{{7*7}}</a>'


class Script:
    """One run's records. Each call takes the seconds since the run began."""

    def __init__(
        self, began=1_800_000_000.0, *, node="n1", host="127.0.0.1", room=8 * GiB, **start
    ):
        self.records, self.began, self.room, self.pool = [], began, room, f"{node}/host"
        self.add(0, "start", format=1, **start)
        self.add_pool(self.pool, "host", "host memory", host)

    def add(self, time, event, **fields):
        self.records.append({"t": self.began + time, "event": event, **fields})

    def add_pool(self, pool, kind, label, host="127.0.0.1", **more):
        about = {"limit": 64 * GiB, "source": "physical memory", "cap": self.room}
        about |= {"resources": {"CPU": 8}, **more}
        self.add(0, "pool", pool=pool, kind=kind, label=label, node=host, **about)

    def queue(self, time, trial, name=None, **settings):
        name = name or f"train_{trial}"
        self.add(time, "queue", trial=trial, name=name, settings=settings, resources={"CPU": 1})

    def decide(self, time, action, trial, reason="a reason", size=GiB, **more):
        self.add(
            time, action, trial=trial, reason=reason, bytes=size, **{"pool": self.pool, **more}
        )

    def sample(self, time, trials, outsiders=(), pool=None):
        sizes = {"room": self.room, "reserve": self.room // 20, "ours": sum(trials.values())}
        self.add(
            time, "sample", pool=pool or self.pool, trials=trials, outsiders=outsiders, **sizes
        )

    def end(self, time, trial, outcome="complete", **peaks):
        self.add(time, "end", trial=trial, outcome=outcome, peaks=peaks, worked=1.0)

    def run(self, trial, start, end, size=GiB, *, asks=None, gpu=0, **facts):
        """One attempt, with the sample that shows it."""
        self.queue(start, trial)
        self.records[-1]["resources"] = asks or {"CPU": 1}
        self.decide(start, "admit", trial)
        self.sample(start, {trial: size})
        self.end(end, trial, host=size, **({"gpu": gpu} if gpu else {}))
        self.records[-1] |= {"worked": end - start, **facts}

    def history(self):
        return History(sorted(self.records, key=lambda record: record["t"]))

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        lines = (json.dumps(record) + "\n" for record in sorted(self.records, key=lambda r: r["t"]))
        (folder / f"headroom-{self.began:.0f}.jsonl").write_text("".join(lines))
        return folder


def busy_sweep(trials, text=""):
    """Memory follows `width` and `optimizer`, not `lr`. `text` goes wherever users' text can."""
    script, draw = Script(), random.Random(0)
    running, now = [], 1.0

    def sample():
        script.sample(now, {trial: size for _, trial, size in running}, [[f"db{text}", 7, GiB]])

    def finish_one():
        time, trial, size = heapq.heappop(running)
        script.end(time, trial, host=size)
        return max(time, now)

    for number in range(trials):
        trial, width, adam = f"t{number:05}", draw.randint(100, 900), draw.random() < 0.5
        size = int(width * (1 + adam) * draw.uniform(0.95, 1.05) * MiB)
        optimizer = ("adam" if adam else "sgd") + text
        settings = {f"width{text}": width, "optimizer": optimizer, "lr": draw.random()}
        script.queue(now, trial, f"train_{trial}{text}", **settings)
        if sum(held for *_, held in running) + size > 0.9 * script.room:
            script.decide(now, "wait", trial, f"it needs room. Held by db{text}", size)
        while sum(held for *_, held in running) + size > 0.9 * script.room:
            now = finish_one()
        now += 0.1
        script.decide(now, "launch", trial)
        script.decide(now, "admit", trial, size=size, expected=int(size * draw.uniform(0.9, 1.1)))
        heapq.heappush(running, (now + draw.uniform(20, 60), trial, size))
        sample()
    while running:
        now = finish_one()
        sample()
    script.add(now, "note", code="stall", message=f"a message{text}")
    script.add(now, "summary", lines=[])
    return script
