"""A short run of `python -m integration.chaos`."""

from integration.chaos.storm import ROOM_MIB, Storm


def test_a_sweep_ends_whole_through_each_kind_of_fault(clusters, tmp_path, forks):
    clusters.start(room=ROOM_MIB)
    tally = Storm(seed=1, faults=7, forks=forks).run(tmp_path, trials=12)
    assert all(tally[kind] for kind in ("outsider", "agent killed", "stall", "interrupt"))
