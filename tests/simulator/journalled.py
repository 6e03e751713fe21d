"""A simulated sweep that keeps a journal."""

import json

from simulator import Headroom
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Conclusion, NodeRead
from tune_headroom.core.first_guesses import FirstGuesses
from tune_headroom.core.policy import Policy
from tune_headroom.journal.history import History
from tune_headroom.journal.recorder import Recorder, lessons


class Journalled(Headroom):
    def __init__(self, scenario):
        super().__init__(scenario)
        self.records = []
        self._recorder = Recorder(self, 0.0, reuse=scenario.reuse)
        self._scenario_jobs = {job.name: job for job in scenario.jobs}
        asked = {"CPU": 1, "GPU": scenario.gpus}
        for job in scenario.jobs:
            self.write(
                "queue", trial=job.name, name=job.name, settings=job.settings, resources=asked
            )

    def write(self, event, **fields):
        self.records.append(json.loads(json.dumps({"t": 1 + self.now(), "event": event, **fields})))

    def record(self, entry):
        super().record(entry)
        if isinstance(entry, NodeRead):
            self._recorder.node(self.runtime.ledger.nodes[entry.node], entry.node, self.now())
        elif isinstance(entry, Decision):
            self._recorder.decision(entry)
        elif isinstance(entry, Conclusion):
            job = self._scenario_jobs[entry.attempt.ticket.trial]
            seconds = job.seconds * (entry.outcome == "complete")
            told = {"cpu": job.cores * seconds, "cpu_start": self.scenario.lags.startup_cpu}
            told["cpu_wait"] = (entry.attempt.course.worked - seconds) * bool(told["cpu"])
            self._recorder.ended(entry.attempt, entry.outcome, entry.lesson, **told)

    def history(self):
        return History([*self.records, {"t": 1 + self.now(), "event": "summary"}])

    def guesses(self):
        return FirstGuesses(list(lessons(self.records, "earlier")), Policy())
