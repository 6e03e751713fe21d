import subprocess
import sys

import pytest
from click.testing import CliRunner

from tune_headroom.cli import main


def test_check_prints_the_values_without_importing_ray(tmp_path):
    (tmp_path / "headroom.yaml").write_text("host: {limit: 512m}")
    code = (
        "import sys; from tune_headroom.cli import main\n"
        "main(['check', 'headroom.yaml'], standalone_mode=False)\n"
        "assert 'ray' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "512MiB = 512 MiB" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [("bad.yaml", "bad.yaml, line 1: host.limit"), ("no.yaml", "cannot be read"), ("", "be read")],
)
def test_check_refuses_bad_input_without_a_traceback(tmp_path, name, message):
    (tmp_path / "bad.yaml").write_text("host: {limit: 16}")
    result = CliRunner().invoke(main, ["check", str(tmp_path / name)], catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.output
