"""A library that leaves the template unsafe to fork is noticed."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks actors")

CHECK = """
from tune_headroom.forking import preload
preload._LIBRARIES_WITHIN_S = 1
print(preload._load_libraries(["library"]))
"""


@pytest.mark.parametrize(
    ("source", "safe"),
    [
        ("open(__file__).close()", True),
        ("device = open(__file__)", False),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (9,))", False),
        ("import time; time.sleep(9)", False),
    ],
)
def test_threads_open_files_and_slow_imports_are_refused(tmp_path, source, safe):
    (tmp_path / "library.py").write_text(source)
    said = subprocess.check_output([sys.executable, "-c", CHECK], cwd=tmp_path, text=True)
    assert said == f"{safe}\n"
