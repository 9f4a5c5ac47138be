"""Runs the command that the arguments name. Results go to stdout, and an error to stderr."""

import io
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import typer

from samebits import __version__
from samebits._base.errors import Error, log
from samebits._base.files import is_full_disk, reason_of
from samebits.cli import (
    _bench,
    _classify,
    _embed,
    _generate,
    _info,
    _inspect,
    _quantize,
    _run,
    _serve,
)
from samebits.cli._output import printable

app = typer.Typer(
    help="Quantize neural networks and run them on CPUs, with the same bits everywhere.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(_quantize.quantize)
app.command()(_quantize.compare)
app.command()(_embed.embed)
app.command()(_classify.classify)
app.command()(_generate.generate)
app.command()(_serve.serve)
app.command()(_run.run)
app.command()(_bench.bench)
app.command()(_inspect.inspect)
app.command()(_info.info)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"samebits {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Prints the version."
    ),
) -> None:
    pass


class _Notes(logging.Handler):
    """Prints log records. sys.stderr is looked up each time, because progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)


def _replace_closed_streams() -> None:
    """Python has None for a standard stream that was closed, as by the shell's 2>&-."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115 (open until the exit)


def run_command() -> None:
    _replace_closed_streams()
    # The hub's client is set up through variables, so that a run on local files need not import it.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escapes what the locale cannot encode. Line buffering makes a full disk fail in print().
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    log.addHandler(_Notes())
    try:
        app(prog_name="samebits")
    except MemoryError:
        sys.exit("error: there is not enough memory for this model and these inputs")
    except (Error, OSError) as error:
        with suppress(OSError):
            sys.stdout.close()  # if stdout failed, Python would flush it and fail again at exit
        message = (
            reason_of(error) if isinstance(error, OSError) and is_full_disk(error) else str(error)
        )
        sys.exit(f"error: {printable(message)}")
