import json
import re

import pyarrow.fs
import pytest

from tests.journal.journals import MARKUP, Script, busy_sweep
from tune_headroom.journal import files
from tune_headroom.journal.history import History
from tune_headroom.report.page import FILE_NAME, render, write_report
from tune_headroom.units import GiB


def data_of(page):
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page)[1])


def page_of(script, later=0):
    return render(History(script.records), "sweep", script.began + later)


def test_markup_reaches_the_page_as_data_only():
    page = render(History(busy_sweep(30, MARKUP).records), MARKUP, 0)
    assert "<img src=x" not in page
    assert data_of(page)["trials"][0]["name"] == "train_t00000" + MARKUP


def test_thinning_keeps_the_peak_and_the_end():
    script = Script()
    for second in range(5000):
        script.sample(second, {"a": 7 * GiB if second == 1234 else GiB})
    samples = data_of(page_of(script))["pools"][0]["samples"]
    assert len(samples) <= 1001
    assert max(sample["ours"] for sample in samples) == 7 * GiB
    assert samples[-1]["time"] == 4999


def test_a_crashed_sweep_with_odd_values_still_gets_a_page(tmp_path):
    script = Script(1000)
    script.queue(0, "a", "\ud800", lr=float("nan"))
    write_report(script.save(tmp_path))
    page = (tmp_path / FILE_NAME).read_text("utf-8")
    assert "the driver has died" in page
    assert data_of(page)["trials"][0]["config"] == "lr=nan"


def test_the_page_is_written_through_the_experiments_filesystem(tmp_path, monkeypatch):
    busy_sweep(3).save(tmp_path / "sweep")
    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    find = files.find
    monkeypatch.setattr(files, "find", lambda *_: find("sweep", remote))
    assert write_report("s3://sweep") == f"s3://sweep/{FILE_NAME}"
    assert len(data_of((tmp_path / "sweep" / FILE_NAME).read_text("utf-8"))["trials"]) == 3


@pytest.mark.parametrize("given", [lambda f: f.as_uri(), lambda f: next(f.glob("*.jsonl"))])
def test_a_uri_or_one_journal_will_do(tmp_path, given):
    write_report(given(Script().save(tmp_path)))
    assert (tmp_path / FILE_NAME).exists()
