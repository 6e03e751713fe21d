import pytest

from integration.guarded_card import *  # noqa: F403

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def pytorch():
    pytest.importorskip("torch")


def test_a_cupy_allocation_waits_too(card):
    pytest.importorskip("cupy")
    first, second = card.trial(), card.trial()
    first.run("kept = block(0.55)")
    second.run("import cupy")
    waiting = card.meanwhile(second.value, "cupy.empty(int(0.55 * total), 'uint8').size")
    card.until("('hold', 2) in events")
    first.kill()
    assert waiting.result(60)


def test_loading_pytorch_for_the_fork_server_leaves_cuda_alone(start_user):
    server = start_user()
    server.run("from tune_headroom.forkserver import preload")
    assert server.value("preload._load_libraries(['torch', 'torch._dynamo'])")
