"""What a trial's logs hold after it has been started again."""

import random
from pathlib import Path

import pytest
from ray import tune

from integration import logs, trainables
from integration.contract_trainables import checkpoint_of, saved_step
from integration.lab import CHATTY
from integration.test_restore import ctrl_c_after, restored
from tune_headroom import MemoryAwareScheduler

EPOCHS = list(range(8))
KINDS = ["starts over", "own file", "checkpoints", "never loads", "numbers itself", "own headroom"]


def test_each_step_is_logged_once_wherever_a_trial_takes_up(lab, cluster):
    def train(config):
        """Runs out of memory once, after five reports, which are better than any that follow."""
        kind, own_file = config["kind"], Path(config["log"]).with_name("last")
        trainables.log(config, "start")
        is_first = trainables.times_logged(config, "start") == 1
        done = saved_step() if kind == "checkpoints" else 0
        if kind == "own file" and own_file.exists():
            done = int(own_file.read_text())
        for epoch in EPOCHS[done:]:
            if epoch == 5 and is_first:
                raise MemoryError
            metrics = {"epoch": epoch, "loss": random.random() - is_first}
            metrics |= {"training_iteration": epoch} if kind == "numbers itself" else {}
            metrics |= {"headroom": 7} if kind == "own headroom" else {}
            if kind == "own file":
                own_file.write_text(str(epoch + 1))
            with checkpoint_of(epoch + 1) as checkpoint:
                saves = kind == "never loads" or (kind == "checkpoints" and epoch % 3 == 2)
                tune.report(metrics, checkpoint=checkpoint if saves else None)

    heard = logs.Heard()
    keep = tune.CheckpointConfig(2, "loss", "min")
    run = {**CHATTY, "callbacks": [heard], "checkpoint_config": keep}
    space = {"kind": tune.grid_search(KINDS)}
    results = lab.fit(train, space, scheduler=MemoryAwareScheduler(), run=run)

    lowest = results.get_dataframe(filter_metric="loss", filter_mode="min")
    for kind, result, best in zip(KINDS, results, lowest["loss"], strict=True):
        steps = [epoch + (kind != "numbers itself") for epoch in EPOCHS]
        assert logs.in_json(result, "epoch") == logs.in_csv(result, "epoch") == EPOCHS, kind
        assert logs.in_json(result, "training_iteration") == steps, kind
        assert logs.in_tensorboard(result, "epoch") == list(zip(steps, EPOCHS, strict=True)), kind
        losses = logs.in_json(result, "loss")
        assert set(losses) <= {report["loss"] for report in heard.results}
        kept = {"own file": 5, "checkpoints": 3}.get(kind, 0)
        assert [loss < 0 for loss in losses] == [epoch < kept for epoch in EPOCHS], kind
        assert best == pytest.approx(min(losses))
        if kept < 5:
            assert logs.in_json(result, "epoch", "result.abandoned.jsonl") == EPOCHS[kept:5]
        assert all(metrics["loss"] in losses for _, metrics in result.best_checkpoints)
        listed = {Path(saved.path) for saved, _ in result.best_checkpoints}
        latest = {Path(result.checkpoint.path)} if result.checkpoint else set()
        assert set(Path(result.path).glob("checkpoint_*")) == listed | latest
    assert logs.in_json(results[-1], "headroom") == [7] * len(EPOCHS)
    assert results[-1].metrics["tune_headroom"]["attempt"] == 2
    assert "fault" not in [note["code"] for note in lab.journal("note")]


@pytest.mark.parametrize("counts", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_restore_on_a_new_cluster_loses_no_row(lab, clusters, counts):
    def train(config):
        for step, _ in trainables.steps(config):
            count = {"step": step} if counts else {}
            tune.report({"loss": random.random(), "text": str(step), **count})

    clusters.start()
    with ctrl_c_after(lab, steps=4):
        space = {"steps": 8, "seconds": 0.2}
        [first] = lab.fit(train, space, scheduler=MemoryAwareScheduler(), run=CHATTY)
    before = logs.in_json(first, "text")
    clusters.stop()
    clusters.start()
    [result] = restored(lab, train).fit()
    anew = [str(step) for step in range(1, 9)]
    assert 3 <= len(before) < 8
    # Without a count nothing proves that it has started over, so all that it reported stands.
    assert logs.in_json(result, "text") == (anew if counts else before + anew)
