import logging
import sys

from tune_headroom.diagnostics.narrator import Narrator
from tune_headroom.terminal import logger, say


class Book:
    def write(self, event, **fields):
        pass


def test_a_message_is_printed_once_and_reaches_other_handlers(capsys, caplog, monkeypatch):
    monkeypatch.setattr(
        logging.root, "handlers", [logging.StreamHandler(sys.stderr), caplog.handler]
    )
    say("100% of \x1b[2J")
    assert capsys.readouterr() == ("tune-headroom: 100% of \\x1b[2J\n", "")
    assert caplog.messages == ["100% of \\x1b[2J"]


def test_a_stall_is_an_error_and_advice_can_be_silenced(capsys, caplog):
    narrator = Narrator(Book(), enforce=True)
    logger.setLevel(logging.WARNING)
    try:
        for code in ("stall", "cap", "driver"):
            narrator.note(code, code)
    finally:
        logger.setLevel(logging.INFO)
    assert {(r.levelname, r.code) for r in caplog.records} == {
        ("ERROR", "stall"),
        ("WARNING", "driver"),
    }
    assert "cap" not in capsys.readouterr().out
