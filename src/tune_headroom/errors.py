"""The errors with which tune-headroom ends a sweep. Each leaves it restorable."""

from ray.tune import TuneError


class HeadroomError(TuneError):
    pass


class NothingFitsError(HeadroomError):
    """Every trial was too large."""


class StalledError(HeadroomError):
    """No trial can start, and waiting will not help or has lasted past `wait_timeout`."""


class TooLargeToShipError(HeadroomError):
    """The trainable captures more than Ray will send to an actor."""


class UnsupportedRayError(HeadroomError):
    """This Ray lacks something that tune-headroom needs."""
