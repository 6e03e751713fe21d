import os
from types import SimpleNamespace

import psutil

from tune_headroom.core.holder import Holder
from tune_headroom.node.registry import Entry, Registry
from tune_headroom.probes.host import Ceiling
from tune_headroom.probes.nvml import CardReading
from tune_headroom.report import machine_status
from tune_headroom.report.machine_status import card_facts, describe, host_facts
from tune_headroom.units import GiB


def text_of(pool):
    return " ".join(describe({"raylet": 9, "pools": [pool], "sweeps": [], "faults": []}).split())


def test_a_nested_cgroup_that_ray_misses_shows_as_a_gap():
    ceilings = [
        Ceiling("physical memory", 100 * GiB, 20 * GiB),
        Ceiling("cgroup /job memory.max", 8 * GiB, 6 * GiB),
        Ceiling("Ray's memory monitor (95% of 100 GiB)", 95 * GiB, 20 * GiB),
    ]
    text = text_of(host_facts(ceilings, [Holder("db\x1b[2J", 7, GiB, GiB)], owned=5 * GiB))
    assert "limit 8.00 GiB set by cgroup /job memory.max in use 6.00 GiB" in text
    assert "held 1.00 GiB by db\\x1b[2J (pid 7) unowned 1.00 GiB" in text
    assert "gap 73.00 GiB that Ray takes for free lies beyond cgroup /job" in text


def test_a_cards_unowned_bytes_are_unknown_if_any_processes_are():
    def card(processes):
        return card_facts(CardReading("GPU-1", "H100", "0", 80 * GiB, 70 * GiB, processes))

    known = card({os.getpid(): 9 * GiB})
    assert known["unowned"] == GiB
    assert known["holders"][0]["name"] == psutil.Process().name()
    assert "unowned unknown" in text_of(card({1: None}))


def test_this_machine_is_read_with_its_raylets_threshold_and_its_sweeps(tmp_path, monkeypatch):
    environ = {"RAY_memory_usage_threshold": "0.01"}
    raylet = SimpleNamespace(pid=9, info={"name": "raylet"}, environ=lambda: environ)
    monkeypatch.setattr(psutil, "process_iter", lambda _: [raylet])
    monkeypatch.setattr("tune_headroom.node.registry.shared_directory", lambda: tmp_path)
    Registry("other").post(
        Entry("abc", name="resnet", held={"host": GiB}, wanted={"host": 2 * GiB})
    )
    text = describe(machine_status.read())
    assert (
        "1.00 GiB  in the trials of resnet, which reserves 0 B more, and waits for 2.00 GiB" in text
    )
    if psutil.LINUX:
        assert "set by Ray's memory monitor (1% of" in text
        assert "raylet 9" in text
