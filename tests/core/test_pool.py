from tune_headroom.core.holder import Holder
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import PoolReading
from tune_headroom.units import GiB, MiB


def reading(free, *outsiders, kind="host", **fields):
    holders = tuple(Holder("job", pid, used, peak) for pid, used, peak in outsiders)
    fields = {"reserve": 0, **fields}
    return PoolReading("p", kind, kind, 16 * GiB, "RAM", free, 0, outsiders=holders, **fields)


def pool(first):
    return Pool(first, now=0.0)


def test_small_programs_that_were_there_first_are_background():
    host = pool(reading(10 * GiB, (1, 400 * MiB, 400 * MiB)))
    assert host.capacity == 10 * GiB
    assert not host.crowded


def test_a_large_job_that_was_there_first_is_waited_for():
    host = pool(reading(4 * GiB, (1, 6 * GiB, 6 * GiB)))
    assert host.capacity == 10 * GiB
    assert host.crowded


def test_what_a_small_program_takes_later_is_not_background():
    host = pool(reading(8 * GiB, (1, 100 * MiB, 100 * MiB)))
    host.update(reading(8 * GiB - 800 * MiB, (1, 900 * MiB, 900 * MiB)), 0, now=1.0)
    assert host.capacity == 8 * GiB


def test_room_lost_to_no_process_is_waited_for_but_not_for_ever():
    host = pool(reading(8 * GiB))
    host.update(reading(8 * GiB), 0, now=10.0)
    host.update(reading(2 * GiB), 0, now=20.0)
    assert host.crowded
    host.update(reading(2 * GiB), 0, now=1000.0)
    assert not host.crowded


def test_one_high_reading_does_not_raise_the_capacity_for_long():
    host = pool(reading(4 * GiB))
    for now, free in [(10.0, 4), (10.1, 8), (10.2, 4)]:
        host.update(reading(free * GiB), 0, now)
    assert host.capacity == 4 * GiB


def test_an_outsiders_recent_peak_is_left_free_and_on_a_card_even_by_a_lone_trial():
    job = (1, GiB, 5 * GiB)
    host, card = pool(reading(8 * GiB, job)), pool(reading(8 * GiB, job, kind="gpu"))
    assert host.usable() == card.usable() == card.usable(lone=True) == 4 * GiB
    assert host.usable(lone=True) == 8 * GiB


def test_outsiders_do_not_eat_into_a_limit_that_leaves_room_for_them():
    host = pool(reading(12 * GiB, (1, 3 * GiB, 5 * GiB), cap=2 * GiB))
    assert host.usable() == host.capacity == 2 * GiB


def test_a_reserve_larger_than_the_room_still_lets_a_trial_in():
    assert pool(reading(2 * GiB, reserve=8 * GiB)).usable() > 0
