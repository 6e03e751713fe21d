"""The journal and restoring, with `storage_path` on a local S3 server."""

import os
import signal
from unittest import mock

import pyarrow.fs
import pytest
from click.testing import CliRunner
from moto.server import ThreadedMotoServer
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from integration.contract_trainables import resumable
from integration.lab import when
from tune_headroom import MemoryAwareScheduler, journal, trial_table
from tune_headroom.cli import main

# Without keys and a region, the S3 client would ask the cloud's metadata address for them.
ACCOUNT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture
def bucket(clusters):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "{}:{}".format(*server.get_host_and_port())
    query = f"?scheme=http&endpoint_override={endpoint}&region=us-east-1"
    with mock.patch.dict(os.environ, ACCOUNT):
        clusters.start(env=ACCOUNT)
        filesystem, _ = pyarrow.fs.FileSystem.from_uri(f"s3://b{query}&allow_bucket_creation=true")
        filesystem.create_dir("sweeps")
        yield lambda path="": f"s3://sweeps{path}{query}"
    server.stop()


@pytest.mark.slow
def test_a_sweep_on_s3_is_restored_with_its_scheduler_its_sizes_and_its_journal(lab, bucket):
    space = {"x": tune.grid_search([1, 2, 3]), "steps": 4, "seconds": 0.3, "mib": 100}
    scheduler = MemoryAwareScheduler(ASHAScheduler(max_t=4, reduction_factor=2))
    with when(lambda: len(lab.events("step")) >= 3, lambda: os.kill(os.getpid(), signal.SIGINT)):
        run = {"storage_path": bucket()}
        lab.fit(resumable, space, scheduler=scheduler, max_concurrent_trials=1, run=run)

    results = tune.Tuner.restore(bucket("/sweep"), resumable).fit()
    # An ASHA that had forgotten the first trial would let the second run to its end.
    assert {r.config["x"]: r.metrics["step"] for r in results} == {1: 4, 2: 1, 3: 1}
    records = list(journal.read(bucket("/sweep")))
    first, second = (record for record in records if record["event"] == "start")
    admits = [r for r in records if r["event"] == "admit" and r["t"] > second["t"]]
    assert (first["restored"], second["restored"]) == (False, True)
    assert admits[-1]["expected"]
    assert len(trial_table(bucket("/sweep"))) == 3
    page = lab.folder / "report.html"
    done = CliRunner().invoke(main, ["report", bucket("/sweep"), "--output", str(page)])
    assert done.exit_code == 0, done.output
    assert page.stat().st_size
