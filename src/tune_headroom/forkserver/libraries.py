"""Which heavy libraries every trial will import before any of its own code can tell."""

import dis
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, cast

from ray import cloudpickle

_SAFE_TO_FORK = {"scipy", "sklearn", "xgboost", "torch", "lightning", "transformers"}
_WITH_TORCH = "torch._dynamo"
"""The first optimizer imports it, which takes as long as PyTorch itself."""
_NOT_THE_USERS = {*sys.stdlib_module_names, "ray", "tune_headroom", "__main__"}
_SETS_VARIABLES = re.compile(
    r"environ\[.*\]\s*=(?!=)|environ\.(setdefault|update|pop)|putenv|load_dotenv"
)
_PART_OF_AN_IMPORT = re.compile(
    r"IMPORT_|STORE_(FAST|DEREF)|LOAD_(CONST|SMALL_INT)|POP_TOP|SWAP|ROT_TWO|NOP|RESUME"
    r"|MAKE_CELL|COPY_FREE_VARS|EXTENDED_ARG"
)


def worth_preloading(trainable: type) -> tuple[str, ...]:
    """Nothing if a module of the user's sets variables, which a library may read as it loads."""
    shipped = _shipped_code(trainable)
    names = _through_the_users_modules(map(_module_of, shipped))
    if any(_SETS_VARIABLES.search(_source(name)) for name in names if _is_the_users(name)):
        return ()
    if entry := _entry(trainable, shipped):
        names.update(_leading_imports(entry))
    found = sorted(name for name in names if _package(name) in _SAFE_TO_FORK)
    found = list(filter(_is_installed, found))
    trains = {"torch", "lightning"} & set(map(_package, found))
    return (*found, _WITH_TORCH) if trains else tuple(found)


def _through_the_users_modules(modules: Iterable[str]) -> set[str]:
    """These, and all that loading the user's own among them brings in."""
    waiting, names = list(modules), set[str]()
    while waiting:
        if (name := waiting.pop()) in sys.modules and name not in names:
            names.add(name)
            if _is_the_users(name):
                imported = map(_module_of, list(vars(sys.modules[name]).values()))
                # A package also holds whichever of its parts the driver happens to have loaded.
                waiting += [other for other in imported if not other.startswith(f"{name}.")]
                waiting.append(name.rpartition(".")[0])
    return names


def _source(module: str) -> str:
    return "".join(linecache.getlines(vars(sys.modules[module]).get("__file__") or ""))


def _shipped_code(trainable: type) -> list[Any]:
    """The modules, classes and functions in its pickle, in the order met."""
    met = []

    class Witness(cloudpickle.CloudPickler):
        def reducer_override(self, thing: Any) -> Any:
            if _module_of(thing):
                met.append(thing)
            return super().reducer_override(thing)  # type: ignore[no-untyped-call]

    with Path(os.devnull).open("wb") as nowhere:
        Witness(nowhere).dump(trainable)  # type: ignore[no-untyped-call]
    return met


def _entry(trainable: type, shipped: list[Any]) -> FunctionType | None:
    """The first of the user's functions to run in a trial."""
    for thing in (getattr(trainable, "setup", None), *shipped):
        # Ray's wrappers take the name and module of what they wrap, but not its globals.
        home = thing.__globals__.get("__name__", "") if type(thing) is FunctionType else None
        if home == "__main__" or (home and _is_the_users(home)):
            return cast(FunctionType, thing)
    return None


def _leading_imports(function: FunctionType) -> Iterator[str]:
    """Later ones may depend on the config, or on what the function has done by then."""
    for instruction in dis.get_instructions(function):
        if not _PART_OF_AN_IMPORT.match(instruction.opname):
            return
        if instruction.opname == "IMPORT_NAME":
            # One that the driver has not loaded may set variables for those that follow it.
            package = _package(instruction.argval)
            known = package in {*_NOT_THE_USERS, *_SAFE_TO_FORK} or package in sys.modules
            if not known or _is_the_users(instruction.argval):
                return
            yield instruction.argval


def _module_of(thing: object) -> str:
    if type(thing) is FunctionType or issubclass(type(thing), type):
        return str(thing.__module__)
    return str(vars(thing).get("__name__", "")) if issubclass(type(thing), ModuleType) else ""


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_the_users(name: str) -> bool:
    return _package(name) not in _NOT_THE_USERS and not _is_installed(name)


def _is_installed(name: str) -> bool:
    """A checkout of the same name may come first on a trial's path, but not on the server's."""
    package = _package(name)
    spec = find_spec(package) if package.isidentifier() else None
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)
