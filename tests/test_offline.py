import os
import site
import subprocess
import sys
from pathlib import Path

from tune_headroom.offline import quiet_environment


def python_prints(code, env):
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


def test_home_has_the_file_that_stops_metadata_requests_and_is_removed():
    with quiet_environment() as env:
        code = "import os; print(os.path.expanduser('~/ray_bootstrap_config.yaml'))"
        config = Path(python_prints(code, env))
        assert config.read_text().strip() == "{}"
    assert not config.parent.exists()


def test_inherited_settings_cannot_point_ray_elsewhere(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "cluster.invalid:6379")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "https://stats.invalid")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    with quiet_environment() as env:
        assert "RAY_ADDRESS" not in env
        assert env["RAY_USAGE_STATS_ENABLED"] == "0"
        assert env["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
        assert env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_user_site_packages_stay_where_they_were():
    with quiet_environment() as env:
        found = python_prints("import site; print(site.getusersitepackages())", env)
    assert found == site.getusersitepackages()


def test_pyenv_and_model_cache_stay_in_the_real_home(monkeypatch):
    for name in ("PYENV_ROOT", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with quiet_environment() as env:
        assert Path(env["PYENV_ROOT"]) == Path.home() / ".pyenv"
        assert Path(env["HF_HOME"]) == Path.home() / ".cache" / "huggingface"


def test_own_choices_are_kept_and_this_process_is_untouched(monkeypatch):
    monkeypatch.setenv("HF_HOME", "/models")
    before = dict(os.environ)
    with quiet_environment() as env:
        assert env["HF_HOME"] == "/models"
        assert env["PATH"] == before["PATH"]
        assert dict(os.environ) == before
