from integration.guarded_card import *  # noqa: F403


def test_no_allocation_waits_for_a_node_that_cannot_read_its_card(card, cards):
    first, second = card.trial(), card.trial()
    first.run("kept = block(0.55)")
    waiting = card.meanwhile(second.run, "block(0.55)")
    card.until("('hold', 2) in events")
    cards.set("lost_0")
    # PyTorch cannot read the card either, as it words its error.
    assert "in block" in str(waiting.exception(60))
