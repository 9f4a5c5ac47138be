"""The samebits command. Results go to stdout; a mistake is one message on stderr."""

import io
import logging
import sys

import typer

from samebits._errors import Error
from samebits.cli import (
    _bench,
    _classify,
    _common,
    _compare,
    _embed,
    _generate,
    _info,
    _inspect,
    _quantize,
    _run,
)

_app = typer.Typer(
    help="Quantize neural networks and run them on CPUs, with the same bits everywhere.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    _quantize.quantize,
    _compare.compare,
    _embed.embed,
    _classify.classify,
    _generate.generate,
    _run.run,
    _bench.bench,
    _inspect.inspect,
    _info.info,
):
    _app.command()(_command)


def main() -> None:
    from huggingface_hub import logging as hub_logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    hub_logging.set_verbosity(logging.ERROR)
    if not sys.stderr.isatty():
        disable_progress_bars()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("samebits").addHandler(handler)
    try:
        _app(prog_name="samebits")
    except MemoryError:
        sys.exit("error: there is not enough memory for this model and these inputs")
    except (Error, OSError) as error:
        sys.exit(f"error: {_common.printable(str(error))}")
