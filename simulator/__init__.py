"""The shipped loops on a simulated clock, with rivals to compare it with."""

from simulator.backend import Headroom
from simulator.driver import Outcome
from simulator.rivals import FixedCap, Oracle
from simulator.scenario import Fault, Hardware, Job, Lags, Outsider, Scenario, Step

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
