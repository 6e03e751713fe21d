"""On a node with cards, trials are forks of a process that has loaded PyTorch but not CUDA."""

import re
import subprocess
import sys

import pytest
import ray
from ray import tune

from integration.lab import wait_until
from tune_headroom import MemoryAwareScheduler

CHECK = """
import json
from tune_headroom.forkserver import preload
# By the driver's word alone, as where it keeps no file open.
preload._what_outlasts_a_fork = lambda: (0, 0)
print(json.dumps(preload._load_libraries(["torch", "torch._dynamo", "library"])))
"""


@pytest.mark.parametrize(
    ("source", "safe"),
    [
        ("import lightning, transformers.trainer", True),
        ("import torch; torch.cuda.is_available()", False),
    ],
)
def test_a_library_that_starts_cuda_is_noticed(run_script, tmp_path, source, safe):
    (tmp_path / "library.py").write_text(source)
    assert run_script(CHECK) is safe


@pytest.fixture
def two_cards(with_cards, forks):
    if not forks:
        pytest.skip("this Ray would give two forks the same ids")
    return lambda **env: with_cards([4, 8], env=env, pytorch=True)


def test_each_fork_has_rays_card_the_nodes_allocator_and_its_own_seed(lab, two_cards):
    cards = two_cards(PYTORCH_ALLOC_CONF="backend:cudaMallocAsync")

    def train(config):
        import torch

        preloaded = "torch._dynamo" in sys.modules
        torch.ones(1, device="cuda")
        lab.signal(f"card-{ray.get_gpu_ids()[0]}")
        wait_until(lambda: len(list(lab.folder.glob("card-*"))) == 2)
        return {
            "loss": 0,
            "preloaded": preloaded,
            "card": int(ray.get_gpu_ids()[0]),
            "visible": torch.cuda.device_count(),
            "size": torch.cuda.mem_get_info()[1],
            "allocator": torch.cuda.get_allocator_backend(),
            "seed": torch.cuda.initial_seed(),
        }

    trainable = tune.with_resources(train, {"gpu": 1})
    results = [
        r.metrics for r in lab.fit(trainable, {}, num_samples=2, scheduler=MemoryAwareScheduler())
    ]
    assert {r["card"]: r["size"] for r in results} == dict(enumerate(cards.sizes))
    assert {(r["preloaded"], r["visible"], r["allocator"]) for r in results} == {
        (True, 1, "cudaMallocAsync")
    }
    assert len({r["seed"] for r in results}) == 2


SWEEPS = """
import sys, ray
from ray import tune
from training import train
from tune_headroom import MemoryAwareScheduler

ray.init(address=sys.argv[1])
trainable = tune.with_resources(train, {"gpu": 1})
for fork in (True, False):
    settings = tune.TuneConfig(scheduler=MemoryAwareScheduler(config={"fork": fork}))
    run = tune.RunConfig(storage_path=sys.argv[2], name=str(fork))
    [result] = tune.Tuner(trainable, tune_config=settings, run_config=run).fit()
    print("Seen:", result.metrics["preloaded"], result.metrics["cuda"])
"""
TRAINING = """
import sys
from settings import BATCH
import torch

def train(config):
    cuda = f"{torch.cuda.mem_get_info()[1] >> 30} GiB {torch.cuda.get_allocator_backend()}"
    return {"preloaded": "torch._dynamo" in sys.modules, "cuda": cuda}
"""


@pytest.mark.parametrize(
    ("variables", "preloaded"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, False),
    ],
)
def test_variables_that_a_module_sets_act_as_in_a_fresh_actor(lab, two_cards, variables, preloaded):
    two_cards()
    # No search of the sources finds this module, or its way to set them.
    (lab.folder / "settings.py").write_text(f"import os; os.environ |= {variables}; BATCH = 1")
    (lab.folder / "training.py").write_text(TRAINING)
    (lab.folder / "main.py").write_text(SWEEPS)
    command = [sys.executable, lab.folder / "main.py", ray.get_runtime_context().gcs_address]
    output = subprocess.check_output([*command, lab.folder], text=True, timeout=120)
    # The first trial is placed on the larger card.
    cuda = "4 GiB native" if preloaded else "8 GiB cudaMallocAsync"
    assert re.findall("Seen: (.*)", output) == [f"{preloaded} {cuda}", f"False {cuda}"]
