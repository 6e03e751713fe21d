"""Two sweeps of one user that share /dev/shm, and perhaps neither a limit nor process ids."""

import os
import time

import pytest

from tests.probes.test_host import Machine
from tests.puppet import linux_only
from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.readings import Orders
from tune_headroom.node.agent import Rounds
from tune_headroom.node.platform import Brief
from tune_headroom.node.registry import Entry, Registry
from tune_headroom.units import GiB

pytestmark = linux_only
NO_SUCH_PID = 2**22 + 1


@pytest.fixture(autouse=True)
def shm(monkeypatch, tmp_path):
    (folder := tmp_path / "shm").mkdir()
    for module in ("forkserver.folders", "node.registry"):
        monkeypatch.setattr(f"tune_headroom.{module}.shared_directory", lambda: folder)
    return folder


@pytest.mark.parametrize(
    ("other_job", "promised", "lost"),
    [("job1/step_1", 20, 20), ("job2/step_0", 20, 0), ("job2/step_0", 30, 5)],
)
def test_a_promise_counts_only_under_the_limits_that_it_is_made_under(
    tmp_path, other_job, promised, lost
):
    machine = Machine(tmp_path)  # With 40 GiB free.
    for job in ("job1", "job2"):
        machine.v2(job, limit=16 * GiB)
    probe = machine.probe("0::/job1/step_0", enabled=False)
    theirs = machine.probe(f"0::/{other_job}", pid=9).scopes()
    Registry("other").post(Entry("other", {"host": GiB}, {"host": promised * GiB}, scopes=theirs))
    rounds = Rounds(Brief("ours", PoolRule(), PoolRule()), "node", probe, {}, os.getpid())
    try:
        rounds.tick(Orders())
        host = rounds.reading().pools[0]
    finally:
        rounds.platform.close()
    assert (host.free, host.promised) == (15 * GiB, lost * GiB)
    assert bool(host.other_sweeps) == other_job.startswith("job1")


def test_the_leases_of_another_container_are_kept_though_its_agent_cannot_be_seen(shm):
    Registry("theirs").post(Entry("theirs", agent=NO_SUCH_PID, namespace="pid:[1]"))
    Registry("dead").post(Entry("dead", agent=NO_SUCH_PID))
    assert [entry.sweep for entry in Registry("ours").others()] == ["theirs"]
    for hours, kept in ((1, ["theirs.leases"]), (25, [])):
        os.utime(shm / "theirs.leases", (time.time() - 3600 * hours,) * 2)
        assert Registry("ours").others() == []
        assert [path.name for path in shm.glob("*.leases")] == kept
