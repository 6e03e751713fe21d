"""The monitor over real processes on stand-in cards. A dict stands for Ray's books."""

import os
import time
import uuid

import psutil
import pytest

from integration.fakegpu.card_user import CardUser
from tests.node.test_monitor import HOST, FixedHost
from tests.probes.test_nvml import cards  # noqa: F401
from tests.puppet import linux_only
from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.pressure import Pressure, Remedy
from tune_headroom.core.readings import Order, Orders
from tune_headroom.forkserver.folders import WORKER_VARIABLE, sweep_directory
from tune_headroom.node.agent import Rounds
from tune_headroom.node.platform import Brief
from tune_headroom.trial.slot import slot_path
from tune_headroom.units import GiB

pytestmark = linux_only
EITHER = pytest.mark.parametrize("foreign", [False, True], ids=["local", "foreign"])


class Node:
    def __init__(self, fake):
        self.fake, self.books, self.users, self.leases = fake, {}, [], {}

    def open(self, environ=None, **brief):
        self.sweep = uuid.uuid4().hex[:12]
        brief = Brief(self.sweep, PoolRule(), PoolRule(), actor_cards=self.books.copy, **brief)
        self.rounds = Rounds(brief, "node", FixedHost(), environ or {}, os.getpid())

    def process(self, lease=None, **env):
        tag = {WORKER_VARIABLE: f"{self.sweep}/{lease}"} if lease else {}
        self.users.append(user := CardUser(tag | env))
        user.run("from integration.fakegpu import cuda")
        return user

    def trial(self, lease, given=(), **env):
        user, slot = (
            self.process(lease, **env),
            slot_path(sweep_directory(self.sweep, "node"), lease),
        )
        user.run(
            "import pathlib; from tune_headroom.trial.gate import Gatekeeper\n"
            f"keeper = Gatekeeper(pathlib.Path({str(slot)!r}), gpus={len(given)}, cards={given})\n"
            f"keeper.begin({lease}, wait=False)"
        )
        self.leases[lease] = Order(lease, True, {HOST: 0})
        self.until(lambda: lease in self.workers and self.workers[lease].cards is not None)
        self.until(lambda: self.workers[lease].phase == "running")
        return user

    def until(self, condition):
        deadline = time.monotonic() + 20
        while True:
            self.rounds.tick(Orders(dict(self.leases), issued=max(self.leases, default=0)))
            reading = self.rounds.reading()
            self.workers, self.pools = reading.workers, {p.card: p for p in reading.pools[1:]}
            if self.pools and condition():
                return
            assert time.monotonic() < deadline, reading
            time.sleep(0.01)

    def pool(self, card):
        return f"node/{self.fake.uuid(card)}"

    def holds(self, lease, card, gib):
        return self.workers[lease].used.get(self.pool(card)) == gib * GiB + self.fake.context


@pytest.fixture
def node(cards, monkeypatch, tmp_path):  # noqa: F811
    (folder := tmp_path / "shm").mkdir()
    for module in ("forkserver.folders", "node.registry"):
        monkeypatch.setattr(f"tune_headroom.{module}.shared_directory", lambda: folder)
    monkeypatch.setattr("tune_headroom.node.agent._STILL_S", 0)
    monkeypatch.setattr("tune_headroom.node.cards._SURVEY_EVERY_S", 0.1)
    yield (made := Node(cards))
    made.rounds.platform.close()
    for user in made.users:
        user.kill()


def test_a_trials_card_is_the_one_that_ray_gave_though_it_sees_more(node):
    node.open({"CUDA_VISIBLE_DEVICES": "0,1"})
    node.trial(1, given=["1"], CUDA_VISIBLE_DEVICES="0,1")
    assert node.workers[1].cards == (node.pool(1),)
    assert node.workers[1].numbered == (node.pool(0), node.pool(1))


@EITHER
def test_workers_that_start_together_are_each_followed_to_their_card(node, foreign):
    node.fake.set("foreign_pids", foreign)
    node.open()
    for lease in (1, 2):
        node.trial(lease)
    helpers = {card: node.process(lease) for lease, card in ((1, 1), (2, 0))}
    node.books |= {helper.pid: {card: 0.5} for card, helper in helpers.items()}
    for card, helper in helpers.items():
        helper.run(f"cuda.allocate({(card + 1) * GiB}, {card})")
    node.until(
        lambda: (
            node.holds(1, 1, 2) and node.holds(2, 0, 1) and node.workers[1].nested.get(node.pool(1))
        )
    )
    assert (node.workers[1].nested, node.workers[1].picked) == ({node.pool(1): 0.5}, ())
    assert not any(pool.outsiders for pool in node.pools.values())


@EITHER
@pytest.mark.parametrize("ray", [{"gpus": 1}, {"environ": {"CUDA_VISIBLE_DEVICES": "0"}}])
def test_only_rays_cards_are_pools_until_a_trial_picks_another(node, foreign, ray):
    node.fake.set("foreign_pids", foreign)
    node.open(**ray)
    trial = node.trial(1, given=["0"])
    assert list(node.pools) == ["0"]
    trial.run(f"cuda.allocate({GiB}, 1)")
    node.until(lambda: node.holds(1, 1, 1))
    assert (list(node.pools), node.workers[1].picked) == (["0", "1"], (node.pool(1),))


@EITHER
def test_the_drivers_own_memory_is_known_for_what_it_is(node, foreign):
    node.fake.set("foreign_pids", foreign)
    driver = node.process()
    driver.run(f"cuda.allocate({GiB})")
    node.open(driver=driver.pid)
    node.until(lambda: any(holder.is_driver for holder in node.pools["0"].outsiders))
    assert "own script" in node.pools["0"].outsiders[0].name


@pytest.mark.parametrize("mps", [False, True])
def test_under_mps_a_trial_is_stopped_and_its_work_ended_before_it_is_killed(
    node, mps, tmp_path, monkeypatch
):
    control, heard = tmp_path / "nvidia-cuda-mps-control", tmp_path / "heard"
    control.write_text(
        f"#!/bin/sh\nread line\nset -- $line\n"
        "[ $1 = get_server_list ] && echo 77 ||\n"
        f"echo $line $(grep State /proc/$3/status) >{heard}\n"
    )
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("tune_headroom.node.mps._DRAIN_S", 0.2)
    node.fake.set("mps", mps)
    node.open()
    trial = node.trial(1, given=["0"])
    trial.run(f"cuda.allocate({GiB})")
    node.until(lambda: node.holds(1, 0, 1))
    node.rounds.platform.apply(Remedy("evict", 1), 1, time.monotonic(), Pressure(-1, GiB))
    node.until(lambda: psutil.Process(trial.pid).status() == psutil.STATUS_ZOMBIE)
    said = heard.read_text().split() if heard.exists() else []
    assert said == ["terminate_client", "77", str(trial.pid), "State:", "T", "(stopped)"] * mps
