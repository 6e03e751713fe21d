import os

import pyarrow.fs
import pytest

from tests.journal.journals import FORMAT_1
from tune_headroom import journal, trial_table
from tune_headroom.journal import recorder
from tune_headroom.journal.files import Journal, JournalError
from tune_headroom.journal.history import History
from tune_headroom.report.page import render
from tune_headroom.units import MiB

LOCAL = pyarrow.fs.LocalFileSystem()


def events(folder):
    return [record["event"] for record in journal.read(str(folder))]


def test_format_1_is_still_read():
    table = trial_table(FORMAT_1)
    assert table["state"].to_dict() == {"a": "complete", "b": "complete", "c": "too large"}
    assert (table["host_peak"] // MiB).tolist() == [700, 1400, 2048]
    assert table.loc["b", ["holds", "held_s", "requeues"]].tolist() == [1, 1, 1]
    assert "ended after 73 s (run 2, restored)" in render(History.read(FORMAT_1), "frozen", 0)


def test_format_1_still_teaches_a_later_sweep():
    lessons = list(recorder.lessons(journal.read(str(FORMAT_1)), "past"))
    assert [(each.settings["width"], each.lesson.sizes["host"]) for each in lessons] == [
        (128, (1300 * MiB, False)),
        (64, (700 * MiB, True)),
        (128, (1400 * MiB, True)),
        (512, (2048 * MiB, False)),
    ]


def test_a_local_record_can_be_read_at_once_and_a_second_run_overwrites_nothing(tmp_path):
    books = [Journal(LOCAL, str(tmp_path), "unused") for _ in range(2)]
    books[0].write("first")
    assert events(tmp_path) == ["first"]
    books[1].write("second")
    assert sorted(events(tmp_path)) == ["first", "second"]
    for book in books:
        book.close()


def test_a_remote_journal_is_staged_and_uploaded_at_the_end(tmp_path):
    (tmp_path / "sweep").mkdir()
    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), LOCAL)
    book = Journal(remote, "sweep", str(tmp_path / "staging"))
    book.write("one")
    assert events(tmp_path / "staging") == ["one"]
    book.close()
    assert [record["event"] for record in journal.read("sweep", remote)] == ["one"]


def test_a_short_write_loses_that_record_alone(tmp_path, monkeypatch):
    book, write = Journal(LOCAL, str(tmp_path), "unused"), os.write
    book.write("before")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data: write(file, data[:9]))
        book.write("torn")
    book.write("after")
    book.close()
    assert events(tmp_path) == ["before", "after"]


def test_a_journal_that_cannot_be_written_complains_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    book = Journal(LOCAL, str(tmp_path / "file" / "sweep"), "unused")
    book.write("one")
    book.write("two")
    book.close()
    assert capsys.readouterr().out.count("cannot write the journal") == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"t": 1, "event": "start", "format": 2}\n', "Upgrade tune-headroom"),
        ("one line\nand another\n", "is not a tune-headroom journal"),
    ],
)
def test_a_file_that_is_not_format_1_is_refused(tmp_path, content, message):
    (tmp_path / "headroom-1.jsonl").write_text(content)
    with pytest.raises(JournalError, match=message):
        events(tmp_path)
