import pytest

from tune_headroom.probes.ray_monitor import RayMonitor
from tune_headroom.units import GiB


def test_the_system_config_beats_the_environment():
    environ = {"RAY_memory_usage_threshold": "0.5", "RAY_min_memory_free_bytes": "1000"}
    assert RayMonitor.from_settings({}, {}) == RayMonitor(0.95, None, True)
    assert RayMonitor.from_settings(environ, {}) == RayMonitor(0.5, 1000, True)
    system_config = {"memory_usage_threshold": 0.8, "memory_monitor_refresh_ms": 0}
    assert RayMonitor.from_settings(environ, system_config) == RayMonitor(0.8, 1000, False)


def test_swap_is_counted_on_request():
    environ = {"RAY_count_swap_in_memory_monitor": "1"}
    assert RayMonitor.from_settings(environ, {}).counts_swap
    assert not RayMonitor.from_settings(
        environ, {"count_swap_in_memory_monitor": False}
    ).counts_swap


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match="RAY_memory_usage_threshold must be a number, not '90%'"):
        RayMonitor.from_settings({"RAY_memory_usage_threshold": "90%"}, {})


def test_min_free_bytes_can_only_raise_the_line():
    assert RayMonitor(0.5, GiB).kill_line(8 * GiB)[1] == 7 * GiB
    assert RayMonitor(0.5, 6 * GiB).kill_line(8 * GiB)[1] == 4 * GiB
