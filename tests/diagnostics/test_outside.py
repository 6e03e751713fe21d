from collections import Counter

import pytest

from tests.core.scene import Scene
from tune_headroom.core.holder import Holder
from tune_headroom.diagnostics import outside
from tune_headroom.units import MiB


def said(sizes, name="ray::Logger", **more):
    """`sizes` gives those of the processes at each look."""
    scene, growth, messages = Scene(), outside.Growth(), []
    for look, processes in enumerate(sizes):
        holders = [Holder(name, pid, n * MiB, n * MiB, **more) for pid, n in enumerate(processes)]
        scene.read(pool={"outsiders": tuple(holders[:8])}, taken=sum(processes) * MiB)
        with pytest.MonkeyPatch.context() as patch:
            actors = Counter(Logger=len(processes))
            patch.setattr(outside.cluster, "count_actors", lambda _, actors=actors: actors)
            messages += filter(None, [growth.look(scene.ledger.nodes["n"], 5.0 * look)])
    return messages


def test_many_small_actors_that_leak_are_named_by_their_class():
    [message] = said([[60] * count for count in range(1, 20)])
    assert "named Logger, of which there are 1" in message
    assert "ray.kill()" in message


def test_one_program_that_keeps_growing_is_named():
    [message] = said([[200 * look] for look in range(1, 8)], name="redis")
    assert "redis went from 200 MiB" in message


def test_nothing_is_said_of_one_jump_or_of_another_sweep():
    assert not said([[100]] * 3 + [[3000]] * 9)
    assert not said([[200 * look] for look in range(1, 8)], is_sweep=True)
