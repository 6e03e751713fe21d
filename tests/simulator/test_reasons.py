"""Every reason that a sweep gives agrees with itself, and with the pool that it is about."""

import re

import pytest

from simulator import Hardware, Headroom
from tests.core.scene import Scene
from tests.simulator.faulty import scenario
from tests.simulator.sweeps import ROOM, decided, jobs, run
from tune_headroom import units
from tune_headroom.core import events
from tune_headroom.units import GiB, MiB, format_apart

SIZE = r"([\d.]+ (?:[KMG]i)?B)"
ROUNDING = 6 * MiB


def size(text):
    number, unit = text.split()
    return float(number) * getattr(units, unit, 1)


def sizes(pattern, text):
    found = re.search(pattern.replace("#", SIZE), text)
    return [size(each) if each else 0 for each in found.groups()] if found else None


def check(decision, limit=ROOM):
    """Tells if it is a wait for bytes."""
    reason = decision.reason
    assert all(size(each) <= limit + ROUNDING for each in re.findall(SIZE, reason))
    if admitted := sizes("^# of .* reserved, of # unreserved", reason):
        assert admitted[0] <= admitted[1]
    if too_large := sizes("needs at least # .* can have #", reason):
        assert too_large[0] > too_large[1]
    wait = sizes("^it .*? # of .*; # is unreserved", reason)
    if wait and " all " not in reason:
        assert wait[0] > wait[1]
    if wait and (held := sizes(r"Held by (?:t\d+|\d+ running trials): #(?:, and # res)?", reason)):
        assert sum(held) + wait[1] * ("by then" not in reason) <= limit + 3 * ROUNDING
    return bool(wait)


@pytest.mark.parametrize("mishaps", [False, True])
def test_the_figures_in_a_reason_bear_it_out(mishaps):
    waits = []
    for seed in range(12):
        driver = Headroom(scenario(seed, mishaps=mishaps))
        driver.run()
        checked = [(decision.action, check(decision)) for _, decision in driver.log]
        waits += [for_bytes for action, for_bytes in checked if action == "wait"]
    assert sum(waits) > 0.8 * len(waits) > 20


@pytest.mark.parametrize("pool", ["host", "gpu"])
@pytest.mark.parametrize("mib", [4001, 5000])
def test_a_trial_that_is_too_large_is_never_said_to_need_what_it_could_have(pool, mib):
    nodes = [Hardware(ROOM, cards=(ROOM,))]
    driver = run(jobs([mib], pool=pool), nodes=nodes, gpus=float(pool == "gpu"))
    [verdict] = decided(driver, "too_large")
    check(verdict, mib * MiB)
    assert re.search("needs (at least|more than)", verdict.reason)


@pytest.mark.parametrize(("promised", "blamed"), [(GiB, False), (7 * GiB, True)])
def test_another_sweep_is_blamed_only_where_its_promises_take_room(promised, blamed):
    scene = Scene()
    scene.read(pool={"cap": 2 * GiB, "promised": promised, "reserve": 0})
    for trial in "abc":
        scene.tell(events.Queued(trial, {}, hints={"host": 900 * MiB}))
    [wait] = (decision for decision in scene.plan() if decision.action == "wait")
    assert check(wait, 8 * GiB if blamed else 2 * GiB)
    assert ("another sweep" in wait.reason) == blamed


def test_no_trial_is_said_to_want_more_than_there_is():
    scene = Scene()
    scene.read(pool={"promised": 4 * GiB})
    scene.tell(events.Queued("a", {}, hints={"host": 11 * GiB}))
    [wait] = scene.plan()
    assert check(wait, 8 * GiB)
    assert "may need all 8.00 GiB of host memory" in wait.reason


def test_two_sizes_that_differ_never_read_the_same():
    assert format_apart(2 * GiB, GiB) == ("2.00 GiB", "1.00 GiB")
    assert format_apart(1537 * MiB, 1536 * MiB) == ("1537 MiB", "1536 MiB")
    assert len(set(format_apart(GiB + 1, GiB))) == 2
