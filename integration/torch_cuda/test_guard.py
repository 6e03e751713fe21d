from integration.guarded_card import *  # noqa: F403
