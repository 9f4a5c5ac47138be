from pathlib import Path

from typer import Argument, Option

from samebits._base.array_files import read_arrays, write_arrays
from samebits._base.files import check_not_an_input, replacing
from samebits.cli._options import Json, Model, Revision, Threads
from samebits.cli._output import check_output_name, print_json, say
from samebits.models.resolve import open_model
from samebits.runtime.session import Session


def run(
    model: Model,
    inputs: Path = Argument(metavar="INPUTS", help="An .npz file with an array for each input."),
    output: Path = Option(..., "--output", "-o", help="The .npz file to write."),
    seed: int = Option(0, min=0, help="What the model's random operators draw from."),
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Run a model on arrays."""
    feeds = read_arrays(inputs)
    files = open_model(model, revision)
    check_not_an_input(output, inputs, files.path)
    check_output_name(output, ".npz")
    session = Session(files, threads, seed=seed)
    names = [port.name for port in session.get_outputs()]
    results = dict(zip(names, session.run(None, feeds), strict=True))
    with replacing(output) as file:
        write_arrays(file, results)
    if as_json:
        described = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape}
            for name, array in results.items()
        ]
        print_json({"output": str(output), "outputs": described})
        return
    say(f"wrote {output}")
    for name, array in results.items():
        say(f"  {name}: {array.dtype} {list(array.shape)}")
