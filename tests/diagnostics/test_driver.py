from types import SimpleNamespace

from tune_headroom.diagnostics.driver_size import Driver
from tune_headroom.units import GiB, MiB


def experiment(parts=None, sizes=None, trials=10):
    return SimpleNamespace(
        parts=lambda: parts, checkpoint_sizes=lambda: sizes, trial_count=trials, not_parts=()
    )


def node(driver_mib, room, cap=None):
    host = SimpleNamespace(capacity=room, reading=SimpleNamespace(cap=cap))
    return SimpleNamespace(driver=driver_mib * MiB, host=host)


def grown(sizes, room, *, cap=None, parts=None):
    driver = Driver(experiment(parts))
    for size in sizes:
        driver.read(node(size, room, cap))
    return driver


def test_growth_that_no_part_explains_blames_none_and_is_said_once():
    driver = grown([200, 400, 600, 900], 2 * GiB, parts={"searcher TPE": [bytes(MiB)]})
    assert "up from 200 MiB. No searcher, callback or stored result" in driver.on_memory()
    assert driver.on_memory() is None


def test_one_jump_or_growth_on_a_large_machine_is_no_news():
    assert grown([200, 200, 900, 900], 2 * GiB).on_memory() is None
    assert grown([200, 400, 600, 900], 200 * GiB).on_memory() is None


def test_the_driver_is_blamed_only_for_room_that_trials_would_have_had():
    actor = 128 * MiB
    assert grown([200, 900], GiB).room_taken(actor) == 700 * MiB
    assert grown([900], 100 * MiB).room_taken(actor) == 900 * MiB
    assert not grown([200, 900], 20 * GiB).room_taken(actor)
    assert not grown([200, 900], GiB, cap=GiB).room_taken(actor)


def test_the_driver_is_not_blamed_for_room_that_went_while_it_kept_its_size():
    driver = grown([400], 2 * GiB)
    driver.read(node(400, 0))
    assert not driver.room_taken(128 * MiB)


def test_a_checkpoint_that_outgrows_its_trials_names_the_part():
    parts = {"callback Small": [], "callback Diarist": [bytes(2 * MiB)]}
    for trials, named in ((10, True), (10_000, False)):
        sizes = {"stored results": MiB}
        driver = Driver(experiment(parts, sizes, trials))
        for step in range(1, 5):
            sizes["callback"] = step * 10 * MiB
            message = driver.on_checkpoint()
        assert ("40 MiB is from callback Diarist" in (message or "")) is named
