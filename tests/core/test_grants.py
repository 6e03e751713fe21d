from tune_headroom.core.grants import grant, unspent
from tune_headroom.core.readings import Order, PoolReading, WorkerReading


def pool(free, ours=0, name="host", **more):
    return PoolReading(name, "host", name, 1000, "test", free, ours, 50, **more)


def order(admitted=True, **needs):
    return Order(0, admitted, needs)


def gated(*leases, host=0, **more):
    return {lease: WorkerReading(lease, "gated", {"host": host}, **more) for lease in leases}


def test_what_was_granted_but_not_yet_taken_is_not_granted_again():
    orders, running = (
        {1: order(host=600), 2: order(host=500)},
        {1: WorkerReading(1, "running", {"host": 100})},
    )
    assert unspent(orders, running, "host") == 500
    assert grant(orders, [pool(900, 100)], running | gated(2)) == []
    assert grant(orders, [pool(1000, 100)], running | gated(2)) == [2]


def test_one_round_counts_its_own_grants_and_lets_a_smaller_lease_pass():
    orders = {1: order(host=600), 2: order(host=600), 3: order(host=300)}
    assert grant(orders, [pool(1000)], gated(*orders)) == [1, 3]


def test_what_an_actor_holds_counts_towards_its_lease():
    assert grant({1: order(host=500)}, [pool(400, 100)], gated(1, host=100)) == [1]


def test_nothing_is_granted_without_the_drivers_word():
    assert grant({1: order(False, host=1)}, [pool(1000)], gated(1)) == []


def test_the_users_limit_and_other_sweeps_promises_bind():
    assert grant({1: order(host=500)}, [pool(1000, cap=400)], gated(1)) == []
    assert grant({1: order(host=500)}, [pool(1000, promised=600)], gated(1)) == []


def test_every_pool_of_a_lease_must_have_room():
    orders = {1: order(host=100, card=500)}
    assert grant(orders, [pool(1000), pool(400, name="card")], gated(1)) == []
    assert grant(orders, [pool(1000), pool(500, name="card")], gated(1)) == [1]


def test_a_trial_on_another_card_than_was_planned_waits():
    pools = [pool(1000), pool(1000, name="planned"), pool(1000, name="other")]
    assert grant({1: order(host=1, planned=1)}, pools, gated(1, cards=("other",))) == []


def test_where_only_a_cards_total_can_be_read_trials_start_one_by_one():
    orders = {lease: order(host=1, card=1) for lease in (1, 2)}
    pools, workers = (
        [pool(1000), pool(1000, name="card", solo_start=True)],
        gated(1, 2, cards=("card",)),
    )
    assert grant(orders, pools, workers) == [1]
    for untouched, granted in ((("card",), []), ((), [2])):
        workers[1] = workers[1]._replace(phase="running", untouched=untouched)
        assert grant(orders, pools, workers) == granted
