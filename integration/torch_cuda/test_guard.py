from integration.guarded_card import *  # noqa: F403


def test_no_allocation_waits_for_a_node_that_cannot_read_its_card(card, cards):
    first, second = card.trial(), card.trial()
    first.run("kept = block(0.55)")
    waiting = card.meanwhile(second.value, "fits(0.55), fits(0.1)")
    card.until("('hold', 2) in events")
    cards.set("lost_0")
    assert waiting.result(60)[0] is False
