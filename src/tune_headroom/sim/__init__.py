"""The shipped core on a simulated clock, with rivals to compare it with."""

from tune_headroom.sim.driver import Outcome
from tune_headroom.sim.headroom import Headroom
from tune_headroom.sim.rivals import FixedCap, Oracle
from tune_headroom.sim.scenario import Fault, Hardware, Job, Lags, Outsider, Scenario, Step

__all__ = [
    "Fault",
    "FixedCap",
    "Hardware",
    "Headroom",
    "Job",
    "Lags",
    "Oracle",
    "Outcome",
    "Outsider",
    "Scenario",
    "Step",
]
