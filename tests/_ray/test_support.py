import pytest
from ray.tune.execution.tune_controller import TuneController

from tune_headroom import HeadroomError, MemoryAwareLimiter, MemoryAwareScheduler


@pytest.mark.parametrize("make", [MemoryAwareScheduler, lambda: MemoryAwareLimiter(None)])
def test_a_ray_that_cannot_be_driven_is_refused_at_once(make, monkeypatch):
    monkeypatch.delattr(TuneController, "_maybe_add_actors")
    with pytest.raises(HeadroomError, match=r"lacks _maybe_add_actors.*works with ray\[tune\] 2"):
        make()


def test_an_attribute_that_instances_no_longer_get_is_missed(monkeypatch):
    monkeypatch.setattr("ray.tune.search.Repeater", type("Repeater", (), {}))
    with pytest.raises(HeadroomError, match="lacks _trial_id_to_group"):
        MemoryAwareScheduler()
