"""Everything that a sweep says goes through the logger here."""

import logging
import sys

logger = logging.getLogger("tune_headroom")


def plain(text: object) -> str:
    """Trial and process names are the user's, and must not be able to drive a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in str(text)
    )


def say(message: str, level: int = logging.WARNING, code: str = "") -> None:
    logger.log(level, plain(message), extra={"code": code})


class _Console(logging.Handler):
    """Prints a message, and hands it to those of the root logger's handlers that would not."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
            print(f"tune-headroom: {text}", flush=True)
        except (OSError, ValueError):
            self.handleError(record)
        consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        for handler in () if logger.propagate else logging.root.handlers:
            has_it = handler in logger.handlers or getattr(handler, "stream", 0) in consoles
            if record.levelno >= handler.level and not has_it:
                handler.handle(record)


logger.addHandler(_Console())
logger.propagate = False
logger.setLevel(logger.level or logging.INFO)
