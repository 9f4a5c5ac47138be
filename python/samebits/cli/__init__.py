"""The samebits command. Results go to stdout, and an error is one message on stderr."""

import io
import logging
import os
import signal
import sys
from contextlib import suppress

import typer

from samebits import __version__
from samebits._base.errors import Error, log
from samebits.cli import _bench, _classify, _embed, _generate, _info, _inspect, _quantize, _run
from samebits.cli._output import printable

_app = typer.Typer(
    help="Quantize neural networks and run them on CPUs, with the same bits everywhere.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_app.command()(_quantize.quantize)
_app.command()(_quantize.compare)
_app.command()(_embed.embed)
_app.command()(_classify.classify)
_app.command()(_generate.generate)
_app.command()(_run.run)
_app.command()(_bench.bench)
_app.command()(_inspect.inspect)
_app.command()(_info.info)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"samebits {__version__}")
        raise typer.Exit


@_app.callback()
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


def main() -> None:
    # The hub's client is set up through variables, so that a run on local files need not import it.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escapes what the locale cannot encode. Line buffering makes a full disk fail in print().
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    log.addHandler(_Notes())
    # SIGTERM becomes an exception, like Ctrl-C, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _app(prog_name="samebits")
    except MemoryError:
        sys.exit("error: there is not enough memory for this model and these inputs")
    except (Error, OSError) as error:
        with suppress(OSError):
            sys.stdout.close()  # if stdout failed, Python would flush it and fail again at exit
        sys.exit(f"error: {printable(str(error))}")
