from tune_headroom.config import HeadroomConfig
from tune_headroom.probes.host import Ceiling
from tune_headroom.probes.nvml import CardReading
from tune_headroom.report.check import describe
from tune_headroom.units import GiB

CEILINGS = [Ceiling("physical memory", 64 * GiB, GiB), Ceiling("cgroup /job", 16 * GiB, 6 * GiB)]
CARD = CardReading("GPU-1", "A100", "0", total=40 * GiB, free=30 * GiB, processes={})


def described(cards=(), **settings):
    lines = describe(HeadroomConfig(**settings), 16 * GiB, CEILINGS, cards)
    return [" ".join(line.split()) for line in lines]


def test_a_limit_is_of_the_total_and_a_reserve_of_the_room():
    assert {
        "limit 50% of 16.00 GiB = 8.00 GiB",
        "reserve 25% of 8.00 GiB = 2.00 GiB",
        "for trials 6.00 GiB, set by the limit setting",
        "limit 90% of 40.00 GiB = 36.00 GiB",
        "for trials 28.50 GiB, set by the card's memory",
    } <= set(described([CARD], host={"limit": "50%", "reserve": "25%"}, gpu={"limit": "90%"}))


def test_defaults_and_settings_for_a_missing_card():
    lines = described(gpu={"limit": "90%"})
    assert {"reserve default = 512 MiB", "for trials 9.50 GiB, set by cgroup /job"} <= set(lines)
    assert lines[-2:] == ["gpu: no NVIDIA card can be read here", "limit 90%"]
    assert not any(line.startswith("warning") for line in lines)


def test_settings_that_do_not_suit_the_machine_are_pointed_out(tmp_path):
    host = {"limit": "24GiB", "reserve": "10GiB", "hint": "11GiB"}
    text = "\n".join(described(host=host, warm_start=tmp_path / "gone\x1b[2J"))
    for phrase in ("limit is above", "one trial at a time", "hint is above", "not found here"):
        assert phrase in text
    assert "\x1b" not in text


def test_a_card_with_unified_memory_has_no_pool():
    card = CardReading("GPU-2", "GB10", "0", total=0, free=0, processes={}, unified=True)
    assert described([card])[-1].endswith("so the host settings apply")
