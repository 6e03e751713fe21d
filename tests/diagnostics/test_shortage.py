import pytest

from tune_headroom._ray.request import Request
from tune_headroom.diagnostics.shortage import could_place

NODES = {"a": {"CPU": 4, "GPU": 1}, "b": {"CPU": 4}}
LABELS = {"a": {"zone": "east"}, "b": {"zone": "west"}}


@pytest.mark.parametrize(
    ("bundles", "strategy", "selector", "possible"),
    [
        ([{"CPU": 5}], "PACK", {}, False),
        ([{"CPU": 3}] * 2, "PACK", {}, True),
        ([{"CPU": 3}] * 3, "PACK", {}, False),
        ([{"CPU": 3}] * 2, "STRICT_PACK", {}, False),
        ([{"CPU": 1}] * 3, "STRICT_SPREAD", {}, False),
        ([{"GPU": 0.5}], "PACK", {"zone": "east"}, True),
        ([{"GPU": 0.5}], "PACK", {"zone": "!east"}, False),
    ],
)
def test_could_place(bundles, strategy, selector, possible):
    request = Request(bundles, False, strategy, [selector] * len(bundles))
    assert could_place(request, NODES, LABELS) is possible
