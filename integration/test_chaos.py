"""A short run of `python -m integration.chaos`."""

from integration.chaos.differential import compare
from integration.chaos.storm import ROOM_MIB, Storm


def test_awkward_trainables_give_what_they_give_under_stock_tune(cluster, tmp_path):
    tally = compare(tmp_path, seed=1, trials=6)
    assert tally["hold"], "memory was not scarce enough to show anything"


def test_a_sweep_ends_whole_through_each_kind_of_fault(clusters, tmp_path, forks):
    clusters.start(room=ROOM_MIB)
    tally = Storm(seed=1, faults=7, forks=forks).run(tmp_path, trials=12)
    assert all(tally[kind] for kind in ("outsider", "agent killed", "stall", "interrupt"))
