import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.journal.journals import Script, busy_sweep
from tune_headroom import cli
from tune_headroom.cli import main


def test_only_the_demo_needs_ray(tmp_path):
    (tmp_path / "headroom.yaml").write_text("host: {limit: 512m}")
    busy_sweep(3).save(tmp_path)
    code = (
        "import sys; from tune_headroom.cli import main\n"
        "for line in '--help', 'check headroom.yaml', 'status', 'status .', 'report . -o r.html':\n"
        "    main(line.split(), standalone_mode=False)\n"
        "assert 'ray' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "512MiB = 512 MiB" in output
    assert "unowned" in output
    assert "trials: 3 complete" in output
    assert output.splitlines()[-1] == str(tmp_path / "r.html")


@pytest.mark.parametrize(
    ("name", "message"),
    [("bad.yaml", "bad.yaml, line 1: host.limit"), ("no.yaml", "cannot be read"), ("", "be read")],
)
def test_check_refuses_bad_input_without_a_traceback(tmp_path, name, message):
    (tmp_path / "bad.yaml").write_text("host: {limit: 16}")
    result = CliRunner().invoke(main, ["check", str(tmp_path / name)], catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize("command", ["status", "report"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("", "Give the folder of an experiment"),
        ("notes.txt", "holds no tune-headroom records"),
    ],
)
def test_a_wrong_folder_gets_a_clear_error(tmp_path, command, name, message):
    (tmp_path / "notes.txt").write_text("not a journal")
    result = CliRunner().invoke(main, [command, str(tmp_path / name)], catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.output


def test_a_report_that_cannot_be_written_gets_a_clear_error(tmp_path):
    arguments = ["report", str(Script().save(tmp_path)), "-o", str(tmp_path / "absent/r.html")]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert "absent" in result.output


def test_watch_follows_a_sweep_to_its_end(tmp_path, monkeypatch):
    script = Script(cli.time.time())
    script.save(tmp_path)
    script.add(1, "summary")
    monkeypatch.setattr(cli.time, "sleep", lambda _: script.save(tmp_path))
    result = CliRunner().invoke(main, ["status", str(tmp_path), "--watch", "--json"])
    lines = result.output.splitlines()
    assert [json.loads(line)["condition"] for line in lines] == ["running", "ended"]
