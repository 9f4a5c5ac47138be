"""Reads an einsum equation of two operands as a dot_general."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits._base.errors import InvalidValueError, check_type

# A letter, or the place of an axis of "..." counted from its end.
Label = str | int


class Plan(NamedTuple):
    # The axes that are summed away first, in lhs and in rhs.
    summed: tuple[tuple[int, ...], tuple[int, ...]]
    dimension_numbers: Any
    # From the product's axes to the result's.
    order: list[int]


def _refuse(equation: str, reason: str) -> InvalidValueError:
    return InvalidValueError(f"equation is {equation!r}; {reason}")


def _labels(equation: str, term: str, spare: int) -> list[Label]:
    before, dots, after = term.partition("...")
    letters = before + after
    if not all([letter.isalpha() and letters.count(letter) == 1 for letter in letters]):
        raise _refuse(equation, f"{term!r} must be different letters, with at most one '...'")
    return [*before, *range(-spare if dots else 0, 0), *after]


def _operand_labels(equation: str, term: str, shape: Sequence[int]) -> list[Label]:
    labels = _labels(equation, term, len(shape) - len(term.replace("...", "")))
    if len(labels) != len(shape):
        raise _refuse(equation, f"{term!r} does not fit an operand of shape {tuple(shape)}")
    return labels


def _output_labels(equation: str, term: str | None, inputs: list[Label]) -> list[Label]:
    spare = len({label for label in inputs if isinstance(label, int)})
    if term is None:
        once = [label for label in inputs if isinstance(label, str) and inputs.count(label) == 1]
        term = "..." + "".join(sorted(once))
    labels = _labels(equation, term, spare)
    if not all([label in inputs for label in labels]):
        raise _refuse(equation, f"the output {term!r} has a letter that no operand has")
    return labels


def plan_einsum(
    equation: str, lhs: Sequence[int], rhs: Sequence[int], sorts_letters: bool = False
) -> Plan:
    """The contracted axes are in lhs's order, or with `sorts_letters` in that of jax.numpy."""
    check_type("equation", equation, str, "a string such as 'btd,dh->bth'")
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2:
        raise _refuse(equation, "it must have two operands")
    left, right = _operand_labels(equation, terms[0], lhs), _operand_labels(equation, terms[1], rhs)
    output = _output_labels(equation, wanted if arrow else None, left + right)
    sizes = dict(zip(left, lhs, strict=True)), dict(zip(right, rhs, strict=True))
    # An axis of size 1 that meets a longer one is broadcast, which is the same as being absent.
    stretched = [
        [label for label in own if own[label] == 1 and other.get(label, 1) != 1]
        for own, other in (sizes, sizes[::-1])
    ]
    have = [[label for label in sizes[side] if label not in stretched[side]] for side in (0, 1)]
    kept = [[label for label in have[side] if label in have[1 - side] + output] for side in (0, 1)]
    shared = [label for label in kept[0] if label in kept[1]]
    batch = [label for label in shared if label in output]
    depth = [label for label in shared if label not in output]
    depth = sorted(depth, key=str) if sorts_letters else depth
    numbers = tuple(
        [
            tuple([tuple([own.index(x) for x in labels]) for own in kept])
            for labels in (depth, batch)
        ]
    )
    product = batch + [label for label in kept[0] + kept[1] if label not in shared]
    summed = [
        tuple([axis for axis, label in enumerate(labels) if label not in own])
        for labels, own in zip((left, right), kept, strict=True)
    ]
    return Plan((summed[0], summed[1]), numbers, [product.index(x) for x in output])
