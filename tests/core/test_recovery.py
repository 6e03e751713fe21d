import random

import pytest

from tests.core import scene as plain
from tests.core.scene import ROOM
from tune_headroom.core import events, tracking
from tune_headroom.core.holder import Holder
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.readings import GuardEvent, WorkerReading
from tune_headroom.units import GiB, MiB

RAISED = OutOfMemory("host")


class Scene(plain.Scene):
    """One trial, read and failed by hand."""

    def __init__(self, other_rooms=(), *, desktop=0, files=0):
        super().__init__()
        self.desktop, self.files, self.oom_kills = desktop, files, 0
        self.queue()
        for index, room in enumerate(other_rooms):
            super().read(node=str(index), room=room)

    def queue(self, **reading):
        self.tell(events.Queued("t", {}))
        self.read(**reading)
        self.plan()
        self.ticket, self.attempt = self.ledger.tickets["t"], self.ledger.attempt("t")

    def read(self, used=0, *, leftover=0, outsider=0, unnamed=0, **more):
        holders = (
            Holder("colleague", 7, outsider, outsider),
            Holder("desktop", 8, self.desktop, self.desktop),
        )
        pool = {
            "outsiders": tuple(holder for holder in holders if holder.used),
            "files": self.files,
        }
        workers = {999: WorkerReading(999, "gone", {"n/host": leftover})} if leftover else {}
        workers |= plain.worker(self.attempt, used) if used else {}
        taken = outsider + unnamed + self.desktop + self.files
        super().read(workers, taken=taken, pool=pool, oom_kills=self.oom_kills, **more)

    def fail(self, error=None, *, fate="raised"):
        verdicts = self.decide(events.Failed("t", error, fate))
        self.tell(events.Ended("t", "error"))
        return verdicts[0] if verdicts else None

    def guard(self, action, used):
        attempt = self.attempt
        self.read(used, events=(GuardEvent(action, attempt.lease, attempt.worker, used, "why"),))


def test_a_death_with_no_sign_of_pressure_is_the_users():
    scene = Scene()
    scene.read(GiB)
    assert scene.fail(fate="vanished") is None
    assert scene.ticket.record.failures == 0


def test_a_death_beside_a_kernel_kill_is_for_memory():
    scene = Scene()
    scene.oom_kills = 1
    scene.read(GiB)
    assert scene.fail(fate="vanished").action == "requeue"


@pytest.mark.parametrize(("leftover", "action"), [(0, None), (ROOM - GiB, "requeue")])
def test_an_error_with_other_causes_counts_only_under_pressure(leftover, action):
    scene = Scene()
    scene.read(GiB, leftover=leftover)
    verdict = scene.fail(OutOfMemory("host", certain=False))
    assert (verdict and verdict.action) == action


def test_a_crowded_trial_comes_back_with_a_larger_reservation():
    scene = Scene()
    scene.read(3 * GiB, leftover=5 * GiB)
    assert scene.fail(RAISED).action == "requeue"
    scene.queue()
    assert scene.attempt.expected("host") > 3.2 * GiB


def test_a_trial_that_fills_the_pool_alone_is_too_large():
    scene = Scene()
    scene.guard("evict", ROOM)
    verdict = scene.fail(fate="vanished")
    assert verdict.action == "too_large"
    assert "8.00 GiB under RAM" in verdict.reason


def test_a_trial_that_fails_in_a_dip_of_the_room_runs_again():
    scene = Scene()
    scene.now += 10
    scene.read()
    scene.read(ROOM * 9 // 10, unnamed=ROOM // 10)
    assert scene.fail(OutOfMemory("host"), fate="vanished").action == "requeue"


def test_a_lone_trial_evicted_well_short_of_the_room_runs_again_but_not_for_ever():
    scene, verdicts = Scene(), []
    while "too_large" not in verdicts and len(verdicts) < 10:
        scene.guard("evict", ROOM * 8 // 10)
        verdicts.append(scene.fail(fate="vanished").action)
        scene.queue()
    assert verdicts == ["requeue"] * 3 + ["too_large"]


def test_the_size_in_the_error_is_used():
    scene = Scene()
    scene.read(GiB)
    assert "at least 21.00 GiB" in scene.fail(OutOfMemory("host", requested=20 * GiB)).reason


def test_nothing_is_too_large_while_an_outsider_holds_the_room():
    scene = Scene()
    scene.read(3 * GiB, outsider=5 * GiB)
    assert scene.fail(RAISED).action == "requeue"
    scene.queue(outsider=5 * GiB)
    assert scene.attempt is None
    assert "colleague (pid 7): 5.00 GiB" in scene.ledger.nodes["n"].wait.reason


def test_a_failure_on_a_small_node_sends_the_trial_to_a_larger_one():
    scene = Scene(other_rooms=[4 * ROOM])
    scene.guard("evict", ROOM)
    assert scene.fail(fate="vanished").action == "requeue"
    scene.queue()
    assert scene.attempt.node.id == "0"


def test_after_two_failures_in_company_it_runs_alone():
    scene, alone = Scene(), []
    for _ in range(2):
        scene.read(GiB, leftover=ROOM - GiB)
        assert scene.fail(RAISED).action == "requeue"
        scene.queue()
        alone.append(bool(scene.attempt.alone))
    assert alone == [False, True]


def test_a_memory_error_with_no_size_far_from_any_limit_gets_one_more_run():
    scene = Scene()
    scene.read(200 * MiB)
    assert scene.fail(RAISED).action == "requeue"
    scene.queue()
    scene.read(200 * MiB)
    assert scene.fail(RAISED) is None


@pytest.mark.parametrize("beside", [{"leftover": 3 * GiB}, {"outsider": 300 * MiB}])
def test_a_request_above_the_largest_capacity_is_too_large_at_once_in_any_company(beside):
    scene = Scene(desktop=300 * MiB)
    scene.read(GiB // 2, **beside)
    assert scene.fail(OutOfMemory("host", requested=16 * GiB)).action == "too_large"


@pytest.mark.parametrize(("what", "named"), [("desktop", "desktop (pid 8)"), ("files", "tmpfs")])
def test_what_stands_in_a_pool_never_makes_a_fitting_trial_too_large(what, named):
    scene = Scene(**{what: GiB})
    scene.guard("evict", ROOM - GiB)
    verdict = scene.fail(fate="vanished")
    assert verdict.action == "crowded_out"
    assert named in verdict.reason


def test_an_error_after_a_hold_earns_one_undisturbed_run_with_peaks_reserved():
    scene = Scene()
    scene.guard("hold", GiB)
    assert scene.fail().action == "rerun"
    scene.queue()
    assert tracking.orders(scene.ledger, scene.attempt.node).leases[scene.attempt.lease].protected
    assert not scene.ledger.knowledge.sizes["host"].pool_policy.guarded
    scene.read(GiB)
    assert scene.fail() is None
    # So it was not our doing, and the sweep need not slow down.
    assert scene.ledger.knowledge.sizes["host"].pool_policy.guarded


def test_an_error_in_an_attempt_that_we_restarted_earns_the_same():
    scene = Scene()
    scene.guard("pause", GiB)
    scene.fail(fate="vanished")
    scene.queue()
    scene.read(GiB)
    assert scene.fail().action == "rerun"


def test_an_error_with_no_remedy_before_it_is_the_users():
    scene = Scene()
    scene.read(GiB)
    assert scene.fail() is None


@pytest.mark.parametrize("seed", range(40))
def test_however_a_trial_fails_by_itself_its_runs_are_bounded(seed):
    rng, scene = random.Random(seed), Scene()
    policy = scene.ledger.policy
    for _ in range(policy.failures_before_alone + policy.most_lone_failures + 1):
        used = rng.randrange(MiB, ROOM)
        leftover = 0 if scene.attempt.alone else rng.choice((0, ROOM - used))
        scene.read(used, leftover=leftover, outsider=rng.choice((0, ROOM - used - leftover)))
        verdict = scene.fail(rng.choice((RAISED, None)), fate=rng.choice(("raised", "vanished")))
        if verdict is None or verdict.action in ("too_large", "crowded_out"):
            return
        scene.now += 5
        scene.queue()
    pytest.fail("it is still being run")


@pytest.mark.parametrize(("used", "action"), [(GiB // 2, None), (7 * GiB, "requeue")])
def test_a_lost_node_is_a_memory_failure_only_near_its_limit(used, action):
    scene = Scene()
    scene.read(used)
    verdict = scene.fail(fate="node lost")
    assert (verdict and verdict.action) == action


def test_a_trial_is_too_large_only_once_it_has_taken_its_node_down_again_and_again():
    scene, actions = Scene(), []
    for _ in range(4):
        scene.read(7 * GiB)
        actions.append(scene.fail(fate="node lost").action)
        scene.read()
        scene.queue()
    assert actions == ["requeue"] * 3 + ["too_large"]


@pytest.mark.parametrize(("minutes", "action"), [(1, "requeue"), (10, "too_large")])
def test_a_larger_node_that_was_lost_is_awaited_for_a_while(minutes, action):
    scene = Scene(other_rooms=[4 * ROOM])
    scene.tell(events.NodeLost("0"))
    scene.now += 60 * minutes
    scene.plan()
    scene.guard("evict", ROOM)
    assert scene.fail(fate="vanished").action == action


def test_a_pause_is_no_failure():
    scene = Scene()
    scene.guard("pause", GiB)
    assert scene.fail(fate="vanished").action == "requeue"
    assert scene.ticket.record.failures == 0
