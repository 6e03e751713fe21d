import pytest

from integration.fakegpu.card_user import CardUser
from integration.guarded_sweeps import *  # noqa: F403


@pytest.fixture
def cluster_with_cards(with_cards):
    cards, users = with_cards([24], pytorch=True), []
    yield cards.sizes, lambda: users.append(CardUser(cards.env)) or users[-1]
    for user in users:
        user.kill()
