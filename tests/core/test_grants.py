from tune_headroom.core.grants import grant, unspent
from tune_headroom.core.readings import Order, PoolReading


def pool(free, ours=0, name="host", **more):
    return PoolReading(name, "host", name, 1000, "test", free, ours, 50, **more)


def order(go=True, **upfront):
    return Order(0, go, upfront)


def test_what_was_granted_but_not_yet_taken_is_not_granted_again():
    orders = {1: order(host=600), 2: order(host=500)}
    running, gated = {1: {"host": 100}}, {2: {"host": 0}}

    assert unspent(orders, running, "host") == 500
    assert grant(orders, [pool(900, 100)], running, gated) == []
    assert grant(orders, [pool(1000, 100)], running, gated) == [2]


def test_one_round_counts_its_own_grants_and_lets_a_smaller_lease_pass():
    orders = {1: order(host=600), 2: order(host=600), 3: order(host=300)}
    assert grant(orders, [pool(1000)], {}, {lease: {} for lease in orders}) == [1, 3]


def test_what_an_actor_holds_counts_towards_its_lease():
    assert grant({1: order(host=500)}, [pool(400, 100)], {}, {1: {"host": 100}}) == [1]


def test_nothing_is_granted_without_the_drivers_word():
    assert grant({1: order(go=False, host=1)}, [pool(1000)], {}, {1: {}}) == []


def test_the_users_limit_and_other_sweeps_promises_bind():
    orders, gated = {1: order(host=500)}, {1: {}}
    assert grant(orders, [pool(1000, cap=400)], {}, gated) == []
    assert grant(orders, [pool(1000, promised=600)], {}, gated) == []


def test_every_pool_of_a_lease_must_have_room():
    orders, gated = {1: order(host=100, card=500)}, {1: {}}
    assert grant(orders, [pool(1000), pool(400, name="card")], {}, gated) == []
    assert grant(orders, [pool(1000), pool(500, name="card")], {}, gated) == [1]
