"""Whether time per trial and memory stay flat over a real sweep of many short trials."""

import subprocess
import sys
import tempfile
import time

import click
import psutil

from benchmarks.scale import deep_size
from tune_headroom.offline import quiet_environment
from tune_headroom.units import MiB

_PARTS = 5


def sweep(trials: int, *, plugin: bool) -> None:
    import ray
    from ray import tune

    from benchmarks.scarce_ray import start_ray
    from integration.lab import agents
    from tune_headroom import MemoryAwareScheduler
    from tune_headroom._ray.tune.sweep import Sweep

    sweeps: set[Sweep] = set()
    spent = [0.0]

    def timed(method):
        def call(self, *args, **kwargs):
            sweeps.add(self)
            began = time.thread_time()
            try:
                return method(self, *args, **kwargs)
            finally:
                spent[0] += time.thread_time() - began

        return call

    for name in ("tick", "enqueue", "reported", "end", "forget"):
        setattr(Sweep, name, timed(getattr(Sweep, name)))

    class Meter(tune.Callback):
        ended, since = 0, None

        def on_trial_start(self, **info):
            self.since = self.since or time.monotonic()

        def on_trial_complete(self, **info):
            self.ended += 1
            if self.ended % (part := trials // _PARTS):
                return
            cells = [1000 * (time.monotonic() - self.since) / part]
            cells += [psutil.Process().memory_full_info().uss / MiB]
            for ours in sweeps:
                state = (ours.ledger, ours.narrator, ours.recorder)
                cells += [1000 * spent[0] / part, deep_size(state) / MiB]
                cells += [agents()[0].memory_full_info().uss / MiB]
            figures = " | ".join(f"{cell:.1f}" for cell in cells)
            print(f"| {'tune-headroom' if plugin else 'Stock'} | {self.ended} | {figures} |")
            self.since, spent[0] = time.monotonic(), 0.0

    def train(config):
        block = b"x" * (config["mib"] << 20)
        tune.report({"loss": len(block)})

    start_ray(num_cpus=4)
    with tempfile.TemporaryDirectory() as storage:
        scheduler = MemoryAwareScheduler() if plugin else None
        results = tune.Tuner(
            train,
            param_space={"mib": tune.randint(1, 8), "lr": tune.loguniform(1e-5, 1e-1)},
            tune_config=tune.TuneConfig(num_samples=trials, scheduler=scheduler, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage, verbose=0, callbacks=[Meter()]),
        ).fit()
    ray.shutdown()
    sys.exit(len(results) != trials or bool(results.errors))


@click.command(help=__doc__)
@click.option("--trials", default=2000, show_default=True, type=click.IntRange(min=_PARTS))
@click.option("--only", type=click.Choice(["headroom", "stock"]))
def main(trials: int, only: str | None) -> None:
    click.echo(
        "| Policy | Trials ended | ms a trial | Driver, MiB | Plugin's CPU ms a trial "
        "| Plugin's state, MiB | Agent, MiB |\n|---|---|---|---|---|---|---|"
    )
    for policy in [only] if only else ["headroom", "stock"]:
        code = f"from {__spec__.name} import sweep; sweep({trials}, plugin={policy == 'headroom'})"
        with quiet_environment() as environment:
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            environment |= {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "PYTHONUNBUFFERED": "1"}
            subprocess.run([sys.executable, "-c", code], env=environment, check=True)


if __name__ == "__main__":
    main()
