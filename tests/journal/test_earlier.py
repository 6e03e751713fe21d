import pyarrow.fs

from tests.journal.journals import Script
from tune_headroom.journal.earlier import experiments_like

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
    found = experiments_like("x", LOCAL, str(tmp_path / "this"))
    assert found == [str(tmp_path / "new"), str(tmp_path / "old")]
    assert experiments_like("x", LOCAL, str(tmp_path / "missing/this")) == []
