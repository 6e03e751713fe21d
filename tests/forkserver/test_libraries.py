"""Which libraries a fork server is asked to import, for trainables as people write them."""

import sys
from importlib import import_module

import pytest
from ray import cloudpickle, tune
from ray.tune.trainable.function_trainable import wrap_function

from tune_headroom.forkserver.libraries import worth_preloading

USES_SCIPY = "import scipy\ndef train(config): return {'loss': scipy.__version__}\n"


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes the user's own modules, which Ray ships by name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def for_script(text):
    names = {"__name__": "__main__"}
    exec(text, names)
    trainable = names["train"]
    if not isinstance(trainable, type):
        trainable = wrap_function(tune.with_resources(trainable, {"cpu": 1}))
    # Tune's registry keeps it pickled.
    return worth_preloading(cloudpickle.loads(cloudpickle.dumps(trainable)))


def test_what_a_script_imports_counts_if_its_trainable_uses_it():
    assert for_script(USES_SCIPY) == ("scipy",)
    assert for_script("import scipy, numpy\ndef train(config): return numpy.pi") == ()


def test_all_that_the_users_modules_import_counts(modules):
    modules(
        my_model="from scipy.special import softmax\nsize = 1\ndef build(): pass",
        my_training="from my_model import build\ndef train(config): pass",
    )
    assert for_script("from my_training import train") == (
        import_module("scipy.special").softmax.__module__,
    )


def test_imports_that_open_the_trainable_count():
    body = "    import time\n    from scipy import special as sp, stats\n    import scipy.io\n"
    assert for_script(f"def train(config):\n    'Trains.'\n{body}") == ("scipy", "scipy.io")
    a_class = "from ray import tune\nclass train(tune.Trainable):\n  def setup(self, config):\n"
    assert for_script(a_class + body) == ("scipy", "scipy.io")


@pytest.mark.parametrize(
    "first", ["if config['kind']:\n    ", "import os; os.environ['A'] = '1'\n", "import my_setup\n"]
)
def test_an_import_that_follows_the_users_own_code_does_not(modules, first):
    modules(my_setup="")
    body = f"{first}import scipy".replace("\n", "\n    ")
    assert for_script(f"def train(config):\n    {body}") == ()


def test_nor_does_one_that_follows_a_package_which_the_driver_has_not_loaded(monkeypatch):
    script = "def train(config):\n    import filelock, scipy"
    import_module("filelock")
    assert for_script(script) == ("scipy",)
    monkeypatch.delitem(sys.modules, "filelock")
    assert for_script(script) == ()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("os.environ['SCIPY_ARRAY_API'] = '1'", ()),
        ("os.environ.setdefault('A', '1')", ()),
        ("quiet = os.environ['PATH'] == '' or os.environ.get('A')", ("scipy",)),
    ],
)
def test_nothing_is_imported_ahead_of_a_module_that_sets_variables(modules, line, expected):
    modules(my_training=f"import os\ndef prepare():\n    {line}\n{USES_SCIPY}")
    assert for_script("from my_training import train") == expected


def test_a_checkout_of_a_library_is_left_to_each_trial(modules, monkeypatch):
    monkeypatch.delitem(sys.modules, "xgboost", raising=False)
    modules(xgboost="def fit(): pass")
    assert for_script("from xgboost import fit\ndef train(config): fit()") == ()
