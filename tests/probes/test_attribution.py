"""CardLedger against a simulated card, under each way that NVML can list its processes."""

import random

import pytest

from tune_headroom.probes.attribution import UNNAMED, CardLedger, Tenant
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardReading
from tune_headroom.units import GiB, MiB

CONTEXT = 400 * MiB
TOTAL = 24 * GiB
OUTSIDER = 900
LISTINGS = {
    "local": lambda used: dict(used),
    "foreign": lambda used: {pid + 70_000: size for pid, size in used.items()},
    "no_sizes": lambda used: dict.fromkeys(used),
    "foreign_no_sizes": lambda used: dict.fromkeys(pid + 70_000 for pid in used),
    "nothing": lambda used: {},
}
BLIND = ("no_sizes", "foreign_no_sizes", "nothing")


class Card(CudaClients):
    """The truth, shown to a ledger every 0.1 s. Every update checks that no byte is lost."""

    def __init__(self, listing):
        self.listing = LISTINGS[listing]
        self.ledger = CardLedger(self)
        self.now = 1000.0
        self.unnamed_at_most = 64 * MiB
        self.used = {}
        self.tenants = {}
        self.started = set()
        self.contexts = set()
        self.in_container = listing != "local"

    def started_cuda(self, pid):
        return pid in self.started and not (self.in_container and pid == OUTSIDER)

    opens_gpu = started_cuda

    def has_context(self, pid):
        return pid in self.contexts

    def name(self, pid):
        return f"process {pid}"

    def admit(self, key, *pids, count=None, active=True):
        self.tenants[key] = Tenant(frozenset(pids), count, active)

    def hold(self, pid, size, seconds=0.1):
        self.started.add(pid)
        self.contexts.add(pid)
        self.used[pid] = CONTEXT + size
        return self.run(seconds)

    def start(self, key, pid, size, seconds=4):
        self.admit(key, pid)
        self.run(0.1)
        return self.hold(pid, size, seconds)

    def die(self, key):
        pids = self.tenants.pop(key).pids
        self.started -= pids
        self.contexts -= pids

    def release(self, pid, seconds=0.1):
        del self.used[pid]
        return self.run(seconds)

    def run(self, seconds):
        used = sum(self.used.values())
        reading = CardReading("GPU-1", "card", "0", TOTAL, TOTAL - used, self.listing(self.used))
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            shares = self.ledger.update(self.now, reading, self.tenants)
            named = sum(shares.held.values()) + sum(holder.used for holder in shares.outsiders)
            assert 0 <= used - named < self.unnamed_at_most
            assert shares.held.keys() == self.tenants.keys()
            assert min(shares.held.values(), default=0) >= 0
        return shares


@pytest.fixture(params=LISTINGS)
def card(request):
    return Card(request.param)


def outsiders(shares):
    return [(holder.used, holder.recent_peak) for holder in shares.outsiders]


def test_tenants_started_one_at_a_time_are_each_measured(card):
    card.start("a", 1, 2 * GiB, seconds=0.2)
    shares = card.start("b", 2, GiB)
    assert shares.held == {"a": CONTEXT + 2 * GiB, "b": CONTEXT + GiB}
    assert shares.certain == {"a", "b"}
    assert shares.outsiders == []


@pytest.mark.parametrize("listing", LISTINGS)
def test_solo_starts_are_needed_only_without_sizes(listing):
    assert Card(listing).start("a", 1, GiB).needs_solo_start == (listing in BLIND)


def test_a_tenant_that_has_not_touched_the_card_teaches_nothing(card):
    card.admit("a", 1)
    shares = card.hold(OUTSIDER, GiB)
    assert (shares.held, shares.certain) == ({"a": 0}, set())
    assert outsiders(shares) == [(CONTEXT + GiB, CONTEXT + GiB)]


def test_starting_cuda_without_a_context_claims_nobody_elses_bytes(card):
    card.start("a", 1, GiB)
    card.admit("b", 2)
    card.started.add(2)
    shares = card.hold(1, GiB + 500 * MiB, seconds=4)
    assert shares.held == {"a": CONTEXT + GiB + 500 * MiB, "b": 0}


def test_a_context_that_is_built_in_steps_is_charged_whole(card):
    card.start("a", 1, GiB)
    card.admit("b", 2)
    card.started.add(2)
    for size in (14 * MiB, 300 * MiB):
        card.used[2] = size
        card.run(0.1)
    card.hold(2, 0)
    shares = card.hold(2, 3 * GiB, seconds=4)
    assert shares.held == {"a": CONTEXT + GiB, "b": CONTEXT + 3 * GiB}
    assert (shares.certain, shares.outsiders) == ({"a", "b"}, [])


def test_a_late_release_is_named_and_then_forgotten(card):
    card.start("a", 1, 2 * GiB)
    card.start("b", 2, GiB)
    card.die("a")
    (late,) = card.run(8).outsiders
    assert (late.name, late.used) == ("a (exited, not yet released)", CONTEXT + 2 * GiB)
    shares = card.release(1)
    assert (shares.held, shares.outsiders) == ({"b": CONTEXT + GiB}, [])


def test_a_release_after_the_pid_is_unlisted_is_late_too():
    card = Card("local")
    card.start("a", 1, GiB)
    card.die("a")
    card.listing = LISTINGS["nothing"]
    assert [holder.name for holder in card.run(5).outsiders] == ["a (exited, not yet released)"]
    assert card.release(1).outsiders == []


def test_a_release_before_the_news_of_the_exit_is_not_taken_from_a_twin(card):
    card.start("a", 1, GiB)
    card.start("b", 2, GiB)
    card.started.remove(2)
    shares = card.release(2)
    assert shares.held == {"a": CONTEXT + GiB, "b": 0}


def test_an_outsider_keeps_its_peak_for_hours_and_loses_it_when_it_exits(card):
    card.hold(OUTSIDER, GiB, seconds=1)
    card.hold(OUTSIDER, 5 * GiB)
    card.hold(OUTSIDER, GiB, seconds=4)
    card.now += 3 * 3600
    assert outsiders(card.run(4)) == [(CONTEXT + GiB, CONTEXT + 5 * GiB)]
    assert card.release(OUTSIDER, seconds=4).outsiders == []


def test_an_old_peak_expires(card):
    card.hold(OUTSIDER, 5 * GiB)
    card.hold(OUTSIDER, GiB, seconds=4)
    card.now += 7 * 3600
    assert outsiders(card.run(4)) == [(CONTEXT + GiB, CONTEXT + GiB)]


@pytest.mark.parametrize("count", [None, 2 * GiB])
def test_an_outsider_that_first_rises_beside_a_tenant_keeps_that_peak(card, count):
    card.hold(OUTSIDER, GiB, seconds=1)
    card.start("a", 1, 2 * GiB, seconds=0.1)
    card.admit("a", 1, count=count)
    card.run(4)
    card.hold(OUTSIDER, 5 * GiB, seconds=1)
    shares = card.hold(OUTSIDER, GiB, seconds=4)
    assert outsiders(shares) == [(CONTEXT + GiB, CONTEXT + 5 * GiB)]
    shares = card.hold(OUTSIDER, 5 * GiB)
    assert shares.held == {"a": CONTEXT + 2 * GiB}


def test_an_outsiders_spike_is_remembered_when_the_tenant_exits_soon_after(card):
    card.hold(OUTSIDER, GiB, seconds=1)
    card.start("a", 1, 2 * GiB, seconds=1)
    card.hold(OUTSIDER, 5 * GiB, seconds=0.3)
    card.hold(OUTSIDER, GiB, seconds=1.5)
    card.die("a")
    assert outsiders(card.release(1, seconds=4)) == [(CONTEXT + GiB, CONTEXT + 5 * GiB)]


def test_what_a_tenant_frees_as_it_ends_is_no_outsiders_peak(card):
    card.hold(OUTSIDER, GiB, seconds=1)
    card.start("a", 1, 0, seconds=1)
    card.hold(1, 3 * GiB, seconds=4)
    card.hold(1, 0, seconds=0.3)
    card.die("a")
    assert outsiders(card.release(1, seconds=4)) == [(CONTEXT + GiB, CONTEXT + GiB)]


def test_a_counter_that_lags_does_not_raise_the_outsiders_peak(card):
    card.hold(OUTSIDER, GiB, seconds=1)
    card.start("a", 1, GiB, seconds=0.5)
    card.admit("a", 1, count=GiB)
    card.run(4)
    card.hold(1, 6 * GiB, seconds=1.5)
    card.admit("a", 1, count=6 * GiB)
    shares = card.run(4)
    assert (shares.held, shares.certain) == ({"a": CONTEXT + 6 * GiB}, {"a"})
    assert outsiders(shares) == [(CONTEXT + GiB, CONTEXT + GiB)]


def test_counters_tell_apart_tenants_that_start_together(card):
    card.start("first", 9, GiB, seconds=0.1)
    card.admit("first", 9, count=GiB)
    card.run(4)
    card.admit("a", 1)
    card.admit("b", 2)
    card.hold(1, GiB, seconds=0.1)
    card.admit("c", 3)
    card.started |= {2, 3}
    card.contexts |= {2, 3}
    card.used[2] = CONTEXT + 2 * GiB
    card.hold(3, 5 * GiB)
    for key, pid, count in (("a", 1, GiB), ("b", 2, 2 * GiB), ("c", 3, 5 * GiB)):
        card.admit(key, pid, count=count)
    shares = card.run(4)
    assert shares.held == {key: card.used[min(one.pids)] for key, one in card.tenants.items()}
    assert shares.certain == card.tenants.keys()


@pytest.mark.parametrize("listing", ["foreign", "nothing"])
def test_an_ambiguous_start_is_split_and_corrected_at_an_exit(listing):
    card = Card(listing)
    card.admit("a", 1)
    card.admit("b", 2)
    card.started, card.contexts, card.used = {1}, {1}, {1: CONTEXT + GiB}
    shares = card.hold(2, 3 * GiB, seconds=4)
    assert shares.held == {"a": CONTEXT + 2 * GiB, "b": CONTEXT + 2 * GiB}
    assert shares.certain == set()
    card.die("a")
    shares = card.release(1, seconds=1)
    assert (shares.held, shares.certain) == ({"b": CONTEXT + 3 * GiB}, {"b"})


@pytest.mark.parametrize("listing", BLIND)
def test_ambiguous_growth_is_split_and_corrected_at_an_exit(listing):
    card = Card(listing)
    card.start("a", 1, GiB)
    card.start("b", 2, GiB)
    shares = card.hold(2, 5 * GiB)
    assert shares.held == {"a": CONTEXT + 3 * GiB, "b": CONTEXT + 3 * GiB}
    assert shares.certain == set()
    card.die("a")
    shares = card.release(1, seconds=1)
    assert (shares.held, shares.certain) == ({"b": CONTEXT + 5 * GiB}, {"b"})


def test_a_newcomer_charged_to_a_tenant_is_an_outsider_once_the_tenant_has_gone():
    card = Card("nothing")
    card.start("a", 1, GiB)
    card.hold(OUTSIDER, 2 * GiB, seconds=1)
    card.die("a")
    (holder,) = card.release(1, seconds=1).outsiders
    assert (holder.name, holder.pid, holder.used) == (UNNAMED, None, CONTEXT + 2 * GiB)


def test_a_foreign_pid_that_collides_with_a_tenants_stays_an_outsiders():
    card = Card("foreign")
    card.hold(OUTSIDER, 4 * GiB)
    shares = card.start("a", OUTSIDER + 70_000, GiB)
    assert shares.held == {"a": CONTEXT + GiB}
    assert outsiders(shares) == [(CONTEXT + 4 * GiB, CONTEXT + 4 * GiB)]


def test_a_foreign_pid_is_not_left_with_a_tenant_for_its_forks():
    card = Card("foreign")
    card.start("a", 1, GiB)
    card.admit("a", 1, 2, 3)
    card.started |= {2, 3}
    shares = card.hold(OUTSIDER, 4 * GiB, seconds=4)
    assert (shares.held, shares.certain) == ({"a": CONTEXT + GiB}, {"a"})


def test_a_tenant_is_charged_for_its_whole_tree(card):
    card.start("a", 1, GiB)
    card.admit("a", 1, 2)
    shares = card.hold(2, 2 * GiB, seconds=4)
    assert (shares.held, shares.certain) == ({"a": 2 * CONTEXT + 3 * GiB}, {"a"})


@pytest.mark.parametrize("next_key", ["a", "next"])
def test_a_reused_actor_keeps_its_floor_and_is_measured_again(card, next_key):
    card.start("a", 1, GiB)
    card.start("b", 2, 2 * GiB)
    card.admit("a", 1, active=False)
    assert card.hold(1, 0).held == {"a": CONTEXT, "b": CONTEXT + 2 * GiB}
    del card.tenants["a"]
    shares = card.start(next_key, 1, 3 * GiB)
    assert shares.held == {next_key: CONTEXT + 3 * GiB, "b": CONTEXT + 2 * GiB}
    assert (shares.certain, shares.outsiders) == ({next_key, "b"}, [])


def test_a_listed_outsider_is_named():
    (holder,) = Card("local").hold(OUTSIDER, GiB).outsiders
    assert (holder.name, holder.pid) == (f"process {OUTSIDER}", OUTSIDER)


@pytest.mark.parametrize("seed", range(3))
def test_a_sweep_of_solo_starts_beside_a_restless_outsider_is_measured(card, seed):
    rng = random.Random(seed)
    card.hold(OUTSIDER, 3 * GiB + 100 * MiB)
    for pid in range(1, 25):
        if rng.random() < 0.5:
            card.hold(OUTSIDER, rng.choice([0, 3 * GiB]) + 100 * MiB)
        if len(card.tenants) > 3:
            key = rng.choice(sorted(card.tenants))
            card.die(key)
            card.run(rng.choice([0.1, 0.4]))
            card.release(int(key))
        shares = card.start(str(pid), pid, rng.choice([400, 800, 1600, 3400]) * MiB, seconds=0.6)
        assert shares.held == {key: card.used[int(key)] for key in card.tenants}
    assert outsiders(shares) == [(card.used[OUTSIDER], CONTEXT + 3 * GiB + 100 * MiB)]


@pytest.mark.parametrize("seed", range(3))
def test_no_byte_is_lost_whatever_happens_and_an_empty_card_ends_empty(card, seed):
    rng = random.Random(seed)
    for pid in range(1, 80):
        key, size = rng.choice([*card.tenants, None]), rng.randrange(12) * 200 * MiB
        dead = card.used.keys() - card.started
        match rng.randrange(6):
            case 0 if len(card.used) < 7:
                card.start(str(pid), pid, size, seconds=0.1)
            case 1:
                card.hold(int(key or OUTSIDER), size)
            case 2 if key:
                card.admit(key, int(key), count=size, active=rng.random() < 0.8)
            case 3 if key:
                card.die(key)
            case 4 if dead:
                card.release(min(dead))
        card.run(0.2)
    card.tenants, card.used = {}, {}
    assert card.run(4).outsiders == []


def test_a_fall_that_could_be_anyones_leaves_nobody_certain():
    card = Card("nothing")
    card.start("a", 1, 4 * GiB)
    card.start("b", 2, 5 * GiB)
    assert card.hold(1, 3 * GiB).certain == set()
    card.die("a")
    shares = card.release(1, seconds=1)
    assert (shares.held, shares.certain) == ({"b": CONTEXT + 5 * GiB}, {"b"})


def test_the_drivers_own_bytes_for_many_processes_are_no_outsider():
    card = Card("local")
    card.listing = lambda used: {pid: size - 8 * MiB for pid, size in used.items()}
    card.unnamed_at_most = 128 * MiB
    for pid in range(12):
        shares = card.start(str(pid), pid, 0, seconds=0.1)
    assert shares.outsiders == []


@pytest.mark.parametrize("listing", ["local", "foreign"])
def test_a_child_that_we_hear_of_late_is_still_its_tenants(listing):
    card = Card(listing)
    card.admit("a", 1)
    card.run(0.1)
    card.hold(2, GiB, seconds=0.5)
    card.admit("a", 1, 2)
    shares = card.run(1.5)
    assert (shares.held, shares.outsiders) == ({"a": CONTEXT + GiB}, [])


def test_a_tenant_that_runs_one_cuda_child_after_another_is_charged_for_each(card):
    card.admit("a", 1, 2)
    card.hold(2, GiB, seconds=1)
    card.started.clear()
    assert card.release(2, seconds=1).held == {"a": 0}
    card.admit("a", 1, 3)
    assert card.hold(3, 2 * GiB, seconds=4).held == {"a": CONTEXT + 2 * GiB}


def test_a_counter_at_zero_is_charged_no_context_until_it_has_one(card):
    card.hold(OUTSIDER, GiB)
    card.admit("a", 1, count=0)
    card.started.add(1)
    shares = card.hold(OUTSIDER, 3 * GiB, seconds=4)
    assert (shares.held, outsiders(shares)) == ({"a": 0}, [(CONTEXT + 3 * GiB,) * 2])


@pytest.mark.parametrize("reuse", [False, True])
def test_trials_of_alike_sizes_that_free_before_they_end_are_measured(card, reuse):
    rng = random.Random(0)
    for pid in range(1, 30):
        if len(card.tenants) > 3:
            key = rng.choice(sorted(card.tenants))
            card.hold(int(key), 0, seconds=0.2)
            if reuse:
                pid = int(key)
                card.admit(key, pid, active=False)
                card.run(0.1)
            else:
                card.die(key)
                card.release(int(key))
        shares = card.start(str(pid), pid, rng.choice([1, 2, 3, 6]) * CONTEXT, seconds=0.3)
        assert shares.held == {key: card.used[int(key)] for key in card.tenants}
        assert shares.outsiders == []
