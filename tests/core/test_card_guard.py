import random

import pytest

from tune_headroom.core.card_guard import CardGuard
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer, Occupant
from tune_headroom.core.readings import CardUse, Order, PoolReading, WorkerReading
from tune_headroom.core.sharing import Sharing
from tune_headroom.units import MiB

CARD, RESERVE = 10_500, 500


def trial(lease, holds, asks=0, *, upper=0, parked=500, usual=None, work=10.0, **more):
    """In MiB. With `usual` left out it is in an ordinary step."""
    usual = (asks if more.get("between_steps") else holds) if usual is None else usual
    worker = {name: more.pop(name) for name in ("stalled", "still") if name in more}
    protected, upper = more.pop("protected", False), max(upper, usual) * MiB
    sizes = {"parked": min(parked, holds) * MiB, "usual": usual * MiB}
    use = CardUse("c", holds * MiB, asks * MiB, **{"steps": 9, "stepping": True, **sizes, **more})
    order = Order(lease, True, {}, remaining=lease, protected=protected)
    reading = WorkerReading(lease, "running", {}, {"c": usual * MiB}, unsaved=work, card=use)
    order = order._replace(card_upper=upper, card_soon=upper)
    return Occupant(lease, holds * MiB, order, reading._replace(**worker))


def parked(lease, asks, keeps=500, **more):
    return trial(lease, keeps, asks, parked=keeps, between_steps=True, **more)


class Card:
    def __init__(self):
        self.guard, self.now = CardGuard(Policy()), 0.0

    def look(self, *occupants, after=0.1, **more):
        self.now += after
        ours = sum(occupant.used for occupant in occupants)
        free = CARD * MiB - ours
        pool = PoolReading("c", "gpu", "GPU 0", CARD * MiB, "", free, ours, RESERVE * MiB)
        outcomes = self.guard.decide(self.now, pool, occupants, **more)
        answers = [each for each in outcomes if isinstance(each, Answer)]
        self.allowed = {a.lease: a.allowance // MiB for a in answers if a.allowance is not None}
        self.to_park = {answer.lease for answer in answers if answer.to_park}
        self.remedies = [(r.action, r.lease) for r in outcomes if not isinstance(r, Answer)]
        return self


def test_with_room_a_request_is_granted_with_some_to_spare_and_nobody_parks():
    card = Card().look(trial(1, 2000), trial(2, 1000, 2000))
    assert 2500 <= card.allowed[2] < 8000
    assert (card.to_park, card.remedies) == (set(), [])


def test_neighbours_park_for_a_request_which_is_granted_once_they_have():
    card = Card().look(trial(1, 4000), trial(2, 4000), trial(3, 1000, 6000))
    assert (card.allowed, card.to_park) == ({}, {1, 2})

    card.look(parked(1, 4000), parked(2, 4000), trial(3, 1000, 6000))
    assert card.allowed.keys() == {3}


def test_cache_is_taken_back_before_anyone_has_to_stop():
    card = Card().look(trial(1, 5000, usual=2000), trial(2, 3000), trial(3, 1000, 3000))
    assert card.to_park == {1}


def test_a_request_that_fits_waits_if_nobody_could_then_finish_a_step():
    first = trial(1, 4000, upper=7000, parked=3500)
    assert Card().look(first, trial(2, 1000, 2500, upper=7000)).allowed
    assert not Card().look(first, trial(2, 1000, 3500, upper=7000)).allowed


def test_parked_trials_go_on_in_the_order_of_their_ends():
    card = Card().look(parked(2, 6000), parked(1, 6000))
    assert card.allowed.keys() == {1}
    assert card.look(trial(1, 6000), parked(2, 6000)).to_park == set()


def test_a_wait_is_recorded_once_it_has_lasted():
    card, waiting = Card(), (trial(1, 6000), parked(2, 6000))
    assert card.look(*waiting).remedies == []
    assert card.look(*waiting, after=1).remedies == [("hold", 2)]
    assert card.look(parked(2, 6000, waits=True)).remedies == [("release", 2)]


def test_what_can_never_fit_is_refused_at_once():
    card = Card().look(trial(1, 2000), trial(2, 1000, 11_000))
    assert (card.allowed, card.to_park) == ({2: 1000}, set())


def test_nobody_parks_for_a_request_that_only_an_end_can_meet():
    card = Card().look(trial(1, 4000, parked=3000), trial(2, 1000, 8000))
    assert (card.allowed, card.to_park, card.remedies) == ({}, set(), [])


@pytest.mark.parametrize("seen_out", [False, True])
def test_room_is_kept_for_one_trial_that_rises_as_none_has_yet(seen_out):
    card = Card().look(trial(1, 1500), trial(2, 1500), trial(3, 1500))
    evaluating = [trial(n, 1500, 2200, usual=1500, stepping=False) for n in (1, 2)]
    card.look(*evaluating, trial(3, 1500), seen_out=seen_out)
    assert card.allowed.keys() == ({1, 2} if seen_out else {1})
    assert (3 in card.to_park) != seen_out


def test_a_trial_that_keeps_ever_more_stops_while_another_needs_the_rest_to_finish():
    card = Card().look(trial(1, 4000, upper=6000, parked=4000), parked(2, 3100, 3000, upper=8000))
    assert 2 in card.allowed
    first = trial(1, 4000, upper=6000, parked=4000)
    assert not card.look(first, parked(2, 4300, 4200, upper=8000)).allowed


def test_when_nobody_can_go_on_the_one_that_loses_least_is_evicted():
    card = Card().look(trial(1, 4000, 7000, work=100), trial(2, 4000, 7000, work=5))
    assert card.remedies == [("evict", 2)]


def test_nobody_is_evicted_while_memory_is_on_its_way_back():
    stuck = trial(1, 4000, 7000), trial(2, 4000, 7000)
    assert Card().look(*stuck, returning=1000 * MiB).remedies == []


def test_a_wait_ends_when_the_others_stand_still():
    blocked = trial(1, 4000, upper=7000, parked=3500, stalled=True, stepping=False)
    card = Card().look(blocked, trial(2, 1000, 3500, upper=7000))
    assert (card.allowed, card.remedies) == ({2: 3500}, [("turn", 1)])


def test_beside_an_undisturbed_run_nothing_that_fits_waits():
    first = trial(1, 4000, upper=7000, parked=3500, protected=True)
    card = Card().look(first, trial(2, 1000, 3500, upper=7000))
    assert (card.allowed, card.to_park) == ({2: 3500}, set())


@pytest.mark.parametrize("seed", range(200))
def test_allowances_never_pass_the_card_and_someone_always_moves(seed):
    rng, trials = random.Random(seed), []
    for lease in range(1, rng.randint(2, 7) + 1):
        holds = rng.randint(400, 1450)
        asks, upper = rng.choice((0, holds + rng.randint(1, 7000))), rng.randint(0, 9000)
        between = bool(asks) and rng.random() < 0.5
        keeps = holds if between else rng.randint(300, holds)
        trials.append(trial(lease, holds, asks, upper=upper, parked=keeps, between_steps=between))
    card = Card().look(*trials, seen_out=seed % 2)

    assert sum(card.allowed.get(t.lease, t.used // MiB) for t in trials) <= CARD
    assert card.allowed or card.remedies or not all(t.worker.card.asked for t in trials)


def shared_among(total, companies, jitter=0.0):
    """`total` is a card's steps a second, by the number of trials on it."""
    sharing, rng, now = Sharing(Policy().sharing_loss), random.Random(0), 0.0
    uses = [CardUse("c", 0, stepping=True)] * max(companies)
    for count in companies:
        for _ in range(20):
            now += count / total(count)
            for n, use in enumerate(uses[:count]):
                seconds = count / total(count) * rng.uniform(1 - jitter, 1 + jitter)
                uses[n] = use._replace(steps=use.steps + 1, stepped_at=use.stepped_at + seconds)
            sharing.note(now, dict(enumerate(uses[:count])))
    return sharing


def found_by(*arguments, **options):
    return shared_among(*arguments, **options).most_trials


def test_sharing_stops_where_a_cards_total_no_longer_rises():
    assert found_by(lambda count: min(count, 4), range(1, 9)) == 4
    assert found_by(lambda count: 1 if count == 1 else 0.7, [1, 3]) == 1


def test_a_company_that_was_skipped_is_tried_if_it_could_do_as_much():
    assert found_by(lambda count: min(count, 4), [1, 10]) == 4
    assert found_by(lambda count: 0.7, [2, 8]) == 1
    assert found_by(lambda count: count**0.6, [1, 10]) == 4
    assert found_by(lambda count: count**0.6, [1, 10, 4]) is None


def test_sharing_goes_on_while_it_pays_however_unevenly_steps_go():
    assert found_by(lambda count: count**0.6, range(1, 9), jitter=0.5) is None


def test_a_company_that_is_only_being_tried_is_not_given_out_as_advice():
    assert shared_among(lambda count: count**0.6, [1, 10]).useful is None
    assert shared_among(lambda count: min(count, 4), [1, 10, 4]).useful == 4


def test_one_trial_is_not_taken_for_a_quick_crowd_while_the_others_have_just_parked():
    sharing, now, uses = Sharing(Policy().sharing_loss), 0.0, [CardUse("c", 0, stepping=True)] * 8
    for working, seconds in ((8, 8), (1, 6)):
        for _ in range(int(seconds / 0.01 / working)):
            now += 0.01 * working
            for n, use in enumerate(uses):
                step = {"steps": use.steps + 1, "stepped_at": use.stepped_at + 0.01 * working}
                parks = {"asked": 1, "between_steps": True, "waits": now > 8.5}
                uses[n] = use._replace(**(step if n < working else parks))
            sharing.note(now, dict(enumerate(uses)))
    assert sharing.useful == 1


def test_one_that_ran_alone_long_ago_proves_nothing_about_a_crowd_of_others():
    sharing = Sharing(Policy().sharing_loss)
    for second in range(40):
        use = CardUse("c", 0, steps=second, stepped_at=float(second), stepping=True)
        sharing.note(second, dict.fromkeys([0] if second < 20 else range(1, 8), use))
    assert (sharing.most_trials, sharing.useful) == (1, None)
