"""Texts for a text model that is given no data: some to fit the cures on, others to check on."""

from importlib import resources
from itertools import chain

FITTING = (
    "The ferry leaves at seven, but the café on the quay does not open until half past.",
    "How long should I boil an egg if I want the yolk to stay soft?",
    "Shares fell 4.2% on Tuesday after the company cut its forecast for the rest of 2019.",
    "I loved it!",
    "The plot is thin, the jokes are stale, and two hours have seldom felt so long.",
    "In the third century the town was rebuilt on higher ground, where its walls still stand. "
    "Later kings added a market, a mint and a stone bridge, of which one arch survives.",
    "def mean(values):\n    return sum(values) / len(values)",
    "A woman is slicing onions while two children play with a dog.",
    "Mitochondria convert nutrients into ATP, which the cell uses as a source of energy.",
    "Please send the signed contract by Friday, or let us know if you need more time.",
    "the battery died after three weeks and nobody answered my emails",
    "Demain, il pleuvra sur la côte, mais le soleil reviendra dans l'après-midi.",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "¿Dónde puedo comprar entradas para el concierto del sábado?",
    "Библиотека закрыта по понедельникам.",
    "今天的天气很好，我们去公园散步吧。",
    '"You came back," she said, without looking up from the map. "I had nowhere else to go."',
    "The court held that the tenant was not liable for damage caused before the lease began.",
    "Mix 250 g of flour with a pinch of salt, add the butter, and chill the dough for an hour.",
    "They won 3-1 at home, their fifth victory in a row, and now lead the league by two points.",
    "cheap flights to Lisbon in March",
    "If x is an even number greater than 2, then x cannot be prime, because 2 divides it.",
    "Officials said that the storm had cut power to about 12,000 homes in the north of the "
    "country. Crews worked through the night, and most roads had reopened by morning.",
    "Error 404: the page you asked for could not be found.",
)

_CHECKING = (
    "A man is riding a bicycle down a narrow street.",
    "What is the difference between a comet and an asteroid?",
    "This is a warm, funny film with a wonderful cast.",
    "The central bank left interest rates unchanged, citing slower growth in exports.",
    "my order never arrived and I want a refund",
    "Rivers carry sand to the sea, where currents spread it along the shore. Over thousands of "
    "years this builds beaches, dunes and sometimes whole islands.",
    "Il museo resta aperto fino alle otto di sera.",
    "Restart the router, wait thirty seconds, and try again.",
)
# The questions come in groups on one topic, so that each has near neighbours and near misses.
_GROUP = 4
_SHORT_LIST = 32


def _questions_and_answers() -> list[list[str]]:
    text = resources.files(__package__).joinpath("questions.txt").read_text("utf-8")
    return [entry.split("\n", 1) for entry in text.strip().split("\n\n")]


def checking_prose() -> list[str]:
    """Over 2,048 words, and so at least as many tokens."""
    return [f"{question}\n{answer}\n" for question, answer in _questions_and_answers()]


def checking_texts() -> list[str]:
    return [*_CHECKING, *chain.from_iterable(_questions_and_answers()[:_SHORT_LIST])]


def checking_pairs() -> list[tuple[str, str]]:
    """Each question with its answer, and with another answer on the same topic."""
    questions, answers = zip(*_questions_and_answers()[:_SHORT_LIST], strict=True)
    return [
        (question, answers[other])
        for index, question in enumerate(questions)
        for other in (index, index - index % _GROUP + (index + 1) % _GROUP)
    ]
