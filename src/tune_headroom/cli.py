"""The `tune-headroom` command. Each subcommand imports what it needs, so that --help is quick."""

from pathlib import Path

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tune-headroom")
def main() -> None:
    """Memory-aware scheduling for Ray Tune."""


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a settings FILE, and show what each value comes to on this machine."""
    from tune_headroom.explain.check import check_file

    try:
        click.echo(check_file(file))
    except ValueError as error:  # A ConfigError, or a bad RAY_* variable.
        raise click.ClickException(str(error)) from None
