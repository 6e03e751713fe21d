import pyarrow.fs

from tests.journal.journals import Script
from tune_headroom.journal.earlier import experiments_like, records_in

LOCAL = pyarrow.fs.LocalFileSystem()


def test_only_sweeps_of_the_same_identity_are_found_and_the_latest_comes_first(tmp_path):
    for began, name, identity in [(3000, "new", "x"), (1000, "old", "x"), (4000, "other", "y")]:
        script = Script(began)
        script.add(0, "plan", identity=identity)
        script.save(tmp_path / name)
    Script(5000).save(tmp_path / "without identity")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/headroom-1.jsonl").write_bytes(b"\xff\x00{")
    (tmp_path / "notes.txt").touch()
    found = experiments_like("x", LOCAL, str(tmp_path / "this/own.jsonl"))
    assert found == [str(tmp_path / "new"), str(tmp_path / "old")]
    assert experiments_like("x", LOCAL, str(tmp_path / "missing/this/own.jsonl")) == []


def test_a_sweep_finds_the_one_whose_name_it_was_given(tmp_path):
    first, own = Script(1000, restored=False), Script(2000, restored=False)
    first.add(0, "plan", identity="x")
    folder = str(first.save(own.save(tmp_path / "sweep")))
    assert experiments_like("x", LOCAL, f"{folder}/headroom-2000.jsonl") == [folder]
    assert records_in(LOCAL, folder, f"{folder}/headroom-2000.jsonl") == first.records
