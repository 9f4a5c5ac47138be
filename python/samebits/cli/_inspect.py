from collections import Counter
from collections.abc import Iterable, Sequence

from samebits.cli._options import Json, Model, Revision, Threads
from samebits.cli._output import print_json, print_table, say
from samebits.runtime.session import Session


def _records(keys: str, rows: Iterable[Sequence[object]]) -> list[dict[str, object]]:
    return [dict(zip(keys.split(), row, strict=True)) for row in rows]


def operator_label(op: str, fused: Sequence[str], layers: int) -> str:
    return " + ".join([op if layers == 1 else f"{layers} x {op}", *fused])


def inspect(
    model: Model, revision: Revision = None, threads: Threads = None, as_json: Json = False
) -> None:
    """Show a model's operators, precisions and fusions.

    A pattern that almost fused is listed with the reason.
    """
    session = Session(model, threads, revision=revision)
    nodes = session._core.nodes()
    misses = list(dict.fromkeys(session._core.near_misses()))
    if as_json:
        print_json(
            {
                "inputs": [port._asdict() for port in session.get_inputs()],
                "outputs": [port._asdict() for port in session.get_outputs()],
                "operators": Counter(op for op, *_ in nodes),
                "nodes": _records("op name precision fused layers", nodes),
                "not_fused": _records("pattern node reason", misses),
            }
        )
        return
    for kind, ports in (("input ", session.get_inputs()), ("output", session.get_outputs())):
        for name, dtype, shape in ports:
            sizes = ", ".join("?" if size is None else str(size) for size in shape or ())
            say(f"{kind}  {name}: {dtype} {'of any shape' if shape is None else f'[{sizes}]'}")
    say()
    counts = Counter(
        (operator_label(op, fused, layers), precision) for op, _, precision, fused, layers in nodes
    )
    rows = ([count, *key] for key, count in counts.most_common())
    print_table(["count", "operator", "precision"], rows)
    say()
    for pattern, node, reason in misses:
        say(f"not fused: {pattern} at '{node}': {reason}")
    if not misses:
        say("no attention, layer norm or GELU was left unfused")
