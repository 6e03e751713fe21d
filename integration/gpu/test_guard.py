import textwrap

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


def test_cudnn_and_triton_give_the_same_losses_while_a_neighbour_peaks(card):
    source = """
        torch.backends.cudnn.deterministic = True
        def losses():
            torch.manual_seed(0)
            nn = torch.nn
            layers = nn.Conv2d(3, 64, 3), nn.GELU(), nn.Conv2d(64, 8, 3), nn.Dropout()
            model = torch.compile(nn.Sequential(*layers).cuda())
            optimizer, found = torch.optim.AdamW(model.parameters()), []
            for _ in range(150):
                activations = block(0.3)
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(torch.randn(16, 3, 64, 64, device="cuda")).float().square().mean()
                time.sleep(0.02)
                loss.backward()
                del activations
                optimizer.step()
                optimizer.zero_grad()
                found.append(loss.item())
            return found
    """
    guarded, plain, peaking = card.trial(), card.trial(guarded=False), card.trial()
    for trial in (guarded, plain):
        trial.run(textwrap.dedent(source))
    expected = plain.value("losses()")
    plain.kill()
    training = card.meanwhile(guarded.value, "losses()")
    card.until("reading.workers[1].card and reading.workers[1].card.usual")
    peaking.run("peak = block(0.8)")
    card.until("('hold', 1) in events")
    peaking.run("del peak")
    assert training.result(60) == expected
    assert len(set(expected)) > 100
    assert card.node.value("faults") == []
