"""Everything that is printed goes through here."""

import sys


def plain(text: object) -> str:
    """Trial and process names are the user's, and must not be able to drive a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in str(text)
    )


def say(message: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = plain(message).encode(encoding, "backslashreplace").decode(encoding)
    print(f"tune-headroom: {text}", flush=True)
