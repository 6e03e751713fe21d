import random
import time

import pytest

from integration.gpu.packing import pack
from tune_headroom.units import GiB, format_bytes

pytestmark = pytest.mark.gpu


def test_the_shipped_core_packs_processes_onto_a_card(first_card):
    """Any eight of these at once, which their fraction allows, would overflow it."""
    pytest.importorskip("torch")
    shares = random.Random(0).choices([0.13, 0.18, 0.25, 0.4], k=16)
    sizes = [share * first_card.free / GiB for share in shares]
    began = time.monotonic()
    outcome = pack(sizes, first_card, deadline=began + 150)
    extras = [outcome.peaks[index] - size * GiB for index, size in enumerate(sizes)]
    print(
        f"\n16 trials in {time.monotonic() - began:.0f} s, up to {outcome.most_at_once} at once, "
        f"holding up to {format_bytes(outcome.most_held)} of {format_bytes(first_card.free)}; "
        f"measured {format_bytes(min(extras))} to {format_bytes(max(extras))} above their tensors"
    )
    assert outcome.exit_codes == [0] * 16
    assert outcome.most_at_once >= 3
    assert outcome.most_held > 0.75 * first_card.free
    assert all(0 < extra < 1.5 * GiB for extra in extras)
