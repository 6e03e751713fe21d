"""Imports what a stock actor has imported by the time that the job's folders join its path."""

import ray._private.workers.default_worker  # noqa: F401
