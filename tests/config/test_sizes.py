import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_headroom.config import PoolRule, Size
from tune_headroom.units import GiB, MiB


@pytest.mark.parametrize(
    ("expected", "text", "spellings"),
    [
        (
            2 * GiB,
            "2GiB",
            ["2 Gi", "2g", "2G", " 2\N{NO-BREAK SPACE}GIB ", "2048m", np.int64(2**31)],
        ),
        (2 * 10**9, "2GB", ["2 gb", 2e9, "2e9", "2_000_000_000", "2000000000B"]),
        (1536 * MiB, "1.5GiB", ["1536Mi"]),
        (10 * GiB, "10%", ["10 %", 0.1, "0.1", ".1"]),
        (7 * GiB, "7%", [0.07]),
        (0, "0B", [0, "0%", "0GiB"]),
    ],
)
def test_spellings_of_one_size(expected, text, spellings):
    size = Size.parse(text)
    assert (size.resolve(100 * GiB), str(size)) == (expected, text)
    assert {Size.parse(spelling) for spelling in spellings} == {size}


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (16, "16GiB or 16%"),
        ("4096", "4096GiB or 4096MiB"),
        (1.0, "1GiB or 100%"),
        ("150%", "at most 100%"),
        ("-2GiB", "negative"),
        (-0.1, "negative"),
        ("1,5GB", "1.5GiB"),
        ("2 gigs", "unknown unit"),
        ("1e999", "larger than any memory"),
        *[(bad, "like 2GiB") for bad in (True, float("nan"), float("inf"), "", "2 GiB x", [1])],
    ],
)
def test_a_bad_size_gets_a_remedy(value, remedy):
    with pytest.raises(ValueError, match=remedy):
        Size.parse(value)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.builds(lambda n, shift: Size(n << shift), st.integers(0, 10**6), st.integers(0, 40))
    | st.builds(Size, share=st.floats(1e-6, 1))
)
def test_a_size_reads_back_from_its_text(size):
    assert Size.parse(str(size)) == size


@pytest.mark.parametrize(
    ("room", "reserve"), [(20 * GiB, GiB), (GiB, 64 * MiB), (256 * MiB, 32 * MiB), (-5, 0)]
)
def test_default_reserve(room, reserve):
    assert PoolRule().reserve_bytes(room) == reserve


@pytest.mark.parametrize(("room", "reserve"), [(1000, 200), (4000, 384), (20_000, 1000)])
def test_more_is_kept_under_a_small_cgroup(room, reserve):
    assert PoolRule().reserve_bytes(room * MiB, in_cgroup=True) == reserve * MiB


def test_a_rule_resolves_its_sizes():
    rule = PoolRule(Size.parse("50%"), Size.parse("25%"))
    assert (rule.limit_bytes(8 * GiB), rule.reserve_bytes(4 * GiB)) == (4 * GiB, GiB)
    assert PoolRule().limit_bytes(GiB) is None
    assert PoolRule(reserve=Size.parse(0)).reserve_bytes(GiB) == 0


def test_what_nodes_and_help_import_is_light():
    code = (
        "import sys, tune_headroom.config.sizes, tune_headroom.probes.host, tune_headroom.cli\n"
        "tune_headroom.cli.main(['--help'], standalone_mode=False)\n"
        "assert not {'ray', 'pydantic', 'ruamel'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
