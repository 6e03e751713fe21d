import pytest
from ray.exceptions import OutOfMemoryError, RayTaskError

from tests.core.scene import Scene
from tune_headroom._ray import failures
from tune_headroom.core import events

KILL = OutOfMemoryError("4 worker(s) were killed due to the node running low on memory.")
OF_A_TASK = RayTaskError("train", "", KILL).as_instanceof_cause()


def test_a_kill_of_the_actor_is_told_from_that_of_its_task():
    assert failures.vanished(KILL)
    assert not failures.vanished(OF_A_TASK)


@pytest.mark.parametrize("error", [KILL, OF_A_TASK])
def test_kills_by_ray_that_no_reading_explains_are_never_the_users_error(error):
    scene = Scene()
    for _ in range(3):
        scene.tell(events.Queued("t", {}))
        scene.read()
        scene.plan()
        fate = "vanished" if failures.vanished(error) else "raised"
        failed = events.Failed("t", failures.memory_failure(error, used_gpu=False), fate)
        assert [verdict.action for verdict in scene.decide(failed)] == ["requeue"]
