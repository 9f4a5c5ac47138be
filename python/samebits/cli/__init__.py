"""The samebits command."""

from samebits.cli._stopping import exit_on_signal, unwinding_on_signal


def main() -> None:
    exit_on_signal()
    # Imported only now, since that takes long enough for a user to press Ctrl-C.
    from samebits.cli._commands import run_command

    with unwinding_on_signal():
        run_command()
