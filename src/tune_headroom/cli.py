"""The `tune-headroom` command. Each subcommand imports what it needs, so that --help is quick."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tune_headroom.terminal import plain

_WATCH_EVERY_S = 2.0


def _echo(text: str) -> None:
    click.echo(plain(text))


@contextmanager
def _without_traceback(*expected: type[Exception]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As under `| head`, which click ends quietly.
        raise
    except expected as error:
        raise click.ClickException(plain(error)) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tune-headroom")
def main() -> None:
    """Memory-aware scheduling for Ray Tune."""


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a settings FILE, and show what each value comes to on this machine."""
    from tune_headroom.report.check import check_file

    with _without_traceback(ValueError):  # A ConfigError, or a bad RAY_* variable.
        _echo(check_file(file))


@main.command()
@click.option(
    "--storage",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to put the experiment's folder. Default: among the temporary files.",
)
def demo(storage: Path | None) -> None:
    """Run a small real sweep under a memory limit, in about a minute."""
    from tune_headroom.demo.run import DemoError, run_demo

    # So that being terminated cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _without_traceback(DemoError, OSError):
        run_demo(storage, _echo)


@main.command()
@click.argument("experiment", metavar="DIR")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The local file to write. Default: headroom-report.html in DIR.",
)
def report(experiment: str, output: Path | None) -> None:
    """Write an HTML report on the experiment in DIR, a local folder or a URI."""
    from tune_headroom.journal.files import JournalError
    from tune_headroom.report.page import write_report

    with _without_traceback(JournalError, OSError):
        _echo(write_report(experiment, output))


@main.command()
@click.argument("experiment", metavar="[DIR]", required=False)
@click.option("--watch", is_flag=True, help="Refresh every two seconds, until the sweep ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on a line.")
def status(experiment: str | None, watch: bool, as_json: bool) -> None:
    """Show this machine's memory, or who runs and who waits in the experiment in DIR."""
    from tune_headroom.report import machine_status, sweep_status

    describe = machine_status.describe if experiment is None else sweep_status.describe
    with _without_traceback(ValueError, OSError):
        while True:
            facts = machine_status.read() if experiment is None else sweep_status.read(experiment)
            if watch and not as_json:
                click.clear()
            _echo(json.dumps(facts) if as_json else describe(facts))
            if not watch or facts.get("condition") == "ended":
                return
            time.sleep(_WATCH_EVERY_S)
