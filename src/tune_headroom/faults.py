"""How an error is named in a message."""

import traceback

_LONGEST = 300


def describe(error: BaseException) -> str:
    """Its class and the first line of its text. For one of Ray's wrappers, those of its cause."""
    cause = getattr(error, "cause", None)
    named = cause if isinstance(cause, BaseException) else error
    lines = "".join(traceback.format_exception_only(named)).strip().splitlines()
    return lines[0][:_LONGEST]
