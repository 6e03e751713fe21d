"""Starts trials' actors as forks of one process that has imported Ray Tune.

A fresh actor spends most of its start-up, and most of its memory, on those imports. Each trial
still has a process of its own, in which none of the user's code has run before.
"""
