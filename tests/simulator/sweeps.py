"""Small scenarios, and what a run of one decided."""

from dataclasses import replace

from simulator import Hardware, Headroom, Job, Scenario, Step
from tune_headroom.core.machine import Machine
from tune_headroom.core.validation import validate
from tune_headroom.units import MiB

ROOM = 4000 * MiB


class Validated(Machine):
    def handle(self, event, now):
        instructions = super().handle(event, now)
        validate(self.ledger, now)
        return instructions


def job(name, mib, *, shares=(1, 1, 1, 1), seconds=2.0, pool="host", hinted=False, **more):
    steps = [Step(seconds, **{pool: int(mib * share * MiB)}) for share in shares]
    hints = {pool: (mib + 35 * (pool == "host")) * MiB} if hinted else more.pop("hints", {})
    return Job(name, {"mib": mib}, steps, hints=hints, **more)


def training(trial, parked_share):
    steps = [step._replace(parked=int(step.gpu * parked_share)) for step in trial.steps]
    return replace(trial, steps=steps)


def jobs(sizes, **options):
    return [job(f"t{index}", mib, **options) for index, mib in enumerate(sizes)]


def run(trials, **options):
    options.setdefault("nodes", [Hardware(ROOM, cores=8)])
    driver = Headroom(Scenario(jobs=trials, **options), machine_class=Validated)
    driver.run()
    return driver


def decided(driver, action):
    return [decision for _, decision in driver.log if decision.action == action]
