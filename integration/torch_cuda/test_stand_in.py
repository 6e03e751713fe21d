"""PyTorch's allocator and the stand-in's ledger tell the same story."""

import pytest

from tune_headroom.units import GiB, MiB


@pytest.mark.parametrize("card_sizes", [[1, 4]])
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True"])
def test_the_cache_is_held_until_it_is_emptied(cards, start_user, allocator):
    user = start_user(CUDA_VISIBLE_DEVICES="1", PYTORCH_ALLOC_CONF=allocator)
    user.run("import torch; torch.cuda.is_available()")
    assert cards.used(1) == 0
    user.run(f"torch.empty({600 * MiB}, dtype=torch.uint8, device='cuda')")
    assert (cards.used(0), cards.used(1)) == (0, cards.context + 600 * MiB)
    user.run("torch.cuda.empty_cache()")
    assert cards.used(1) == cards.context


def test_a_neighbour_makes_an_allocation_fail(cards, start_user):
    neighbour, user = start_user(), start_user()
    neighbour.run(f"from integration.fakegpu import cuda; cuda.allocate({2 * GiB})")
    allocate = f"import torch; torch.empty({2 * GiB}, dtype=torch.uint8, device='cuda')"
    with pytest.raises(RuntimeError, match=r"torch\.OutOfMemoryError: .* 1\.41 GiB is free"):
        user.run(allocate)
    assert cards.failures == 2  # PyTorch empties its cache and tries again.
    neighbour.kill()
    user.run(allocate)


def test_a_transformer_takes_its_steps_in_mixed_precision(cards, run_script):
    steps, reserved = run_script("""
        import json, torch
        model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = model(torch.zeros(32, 256, 256).cuda()).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        steps = [int(state["step"]) for state in optimizer.state.values()]
        print(json.dumps([steps, torch.cuda.max_memory_reserved()]))
    """)
    assert set(steps) == {3}
    assert cards.peak() == cards.context + reserved
