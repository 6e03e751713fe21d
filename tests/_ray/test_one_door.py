"""Ray's private names are used in `_ray` alone, and the start-up check knows each."""

import ast
import re
from pathlib import Path

import pytest

import tune_headroom
from tune_headroom._ray.names import NEEDED, NEEDED_IF_IMPORTED

PACKAGE = Path(tune_headroom.__file__).parent
DOOR = PACKAGE / "_ray"
INNER_MODULES = ("ray.tune.execution", "ray.tune.result", "ray.air", "ray.core", "ray.experimental")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imported(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                parts = name.split(".")
                if parts[0] == "ray" and (
                    any(map(is_private, parts)) or name.startswith(INNER_MODULES)
                ):
                    yield parts[-1]


def reached_into(path):
    """Private attributes of other objects, and of Ray's classes from within a subclass."""
    for node in nodes(path):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr


def our_own(*paths):
    """Those that these files define, and some of ours that `_ray` puts on Tune's objects."""
    names = {
        "_replace",
        "_exit",
        "_headroom",
        "_base",
        "_runtime_env",
        "_headroom_busy",
        "_headroom_evicted",
    }
    for node in (node for path in paths for node in nodes(path)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if getattr(node.value, "id", "") == "self" else set()
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def test_no_other_package_reaches_into_ray():
    paths = [path for path in PACKAGE.rglob("*.py") if DOOR not in path.parents]
    own = our_own(*paths) | {"_backends", "_initialized"}  # JAX's and TensorFlow's.
    for path in paths:
        assert not list(imported(path)), path
        # The hooks reach into PyTorch, and stand down where they cannot.
        assert set(reached_into(path)) <= own or path.name in ("hooks.py", "redirect.py"), path


@pytest.mark.parametrize("path", sorted(DOOR.rglob("*.py")), ids=lambda path: path.stem)
def test_the_start_up_check_knows_every_private_name(path):
    own = our_own(path) | {"_memo", "_will_replay", "_slotnames"}
    used = {*imported(path), *(name for name in reached_into(path) if name not in own)}
    listed = re.findall(r"\w+", " ".join(map(" ".join, (NEEDED | NEEDED_IF_IMPORTED).items())))
    assert used - set(listed) == set()
