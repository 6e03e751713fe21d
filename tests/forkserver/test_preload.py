"""A library that leaves the fork server unsafe to fork is noticed."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks actors")

CHECK = """
from tune_headroom.forkserver import preload
preload._LIBRARIES_WITHIN_S = 1
print(preload._load_libraries(["library"]))
"""


@pytest.mark.parametrize(
    ("source", "safe"),
    [
        ("open(__file__).close()", True),
        ("device = open(__file__)", False),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (9,))", False),
        ("import sys; sys.hip = '7.0'; sys.modules['torch.version'] = sys", False),
        ("import time; time.sleep(9)", False),
    ],
)
def test_threads_open_files_and_slow_imports_are_refused(tmp_path, source, safe):
    (tmp_path / "library.py").write_text(source)
    said = subprocess.check_output([sys.executable, "-c", CHECK], cwd=tmp_path, text=True)
    assert said == f"{safe}\n"


SHADOWED = """
import sys
from tune_headroom.forkserver import preload
sys.meta_path.insert(0, watch := preload._ShadowWatch([sys.argv[1]]))
import library
print(watch.shadowed)
"""


@pytest.mark.parametrize(
    ("beside_the_script", "shadowed"),
    [("library.py", True), ("helper/__init__.py", True), ("helper/data.txt", False)],
)
def test_a_module_that_the_job_has_its_own_copy_of_is_noticed(
    tmp_path, beside_the_script, shadowed
):
    (tmp_path / "library.py").write_text("import helper")
    (tmp_path / "helper.py").touch()
    copy = tmp_path / "job" / beside_the_script
    copy.parent.mkdir(parents=True)
    copy.touch()
    command = [sys.executable, "-c", SHADOWED, tmp_path / "job"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"{shadowed}\n"
