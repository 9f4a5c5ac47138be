import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from typer import Argument, BadParameter, Context, Option

from samebits._base.errors import InvalidValueError, log
from samebits._base.files import check_not_an_input, reading
from samebits._base.lines import decode
from samebits._base.progress import progress_bar
from samebits.cli._chat import hold_chat, print_pieces
from samebits.cli._options import (
    CacheMemory,
    Column,
    Draft,
    Json,
    Model,
    ModelSampling,
    Restart,
    Revision,
    Threads,
)
from samebits.cli._output import check_output_name, print_json, say, working
from samebits.data.texts import open_texts, read_texts
from samebits.tasks.generation_job import GenerationJob, record_of
from samebits.tasks.generator import Generator
from samebits.tasks.prompt_encoder import Prompt
from samebits.tasks.reply_options import ReplyOptions


def _json_object(text: str, option: str, example: str) -> dict[str, Any]:
    try:
        found, cause = json.loads(text), ""
    except (ValueError, RecursionError) as error:
        found, cause = None, f" ({error})"
    if not isinstance(found, dict):
        raise BadParameter(
            f"{option} is {text[:80]!r}{cause}; it must be a JSON object, such as '{example}'"
        )
    return found


def _text_of(path: Path) -> str:
    try:
        with reading(path):
            return decode(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except UnicodeDecodeError as error:
        raise InvalidValueError(
            f"'{path}' is not {error.encoding.upper()} throughout; save it as UTF-8"
        ) from None


def _schema(argument: str) -> dict[str, Any]:
    text = argument if argument.lstrip().startswith("{") else _text_of(Path(argument))
    return _json_object(text, "--json-schema", '{"type": "integer"}')


def _run_job(job: GenerationJob, output: Path, restart: bool, as_json: bool) -> None:
    with progress_bar("generating", job.count) as start:
        summary = job.run(output, restart, start)
    if summary.cut_short:
        log.warning(
            "%d of %d replies were cut short; see --max-tokens", summary.cut_short, job.count
        )
    if as_json:
        print_json({"output": str(output), **summary._asdict()})
    else:
        say(
            f"wrote {output}: {job.count} replies, {summary.tokens} tokens, digest {summary.digest}"
        )


def _as_prompt(is_chat: bool, start: list[dict[str, str]]) -> Callable[[str], Prompt]:
    return lambda text: [*start, {"role": "user", "content": text}] if is_chat else text


def generate(
    context: Context,
    model: Model,
    prompt: str | None = Argument(
        None, metavar="PROMPT", help="The text to continue; - reads stdin. With none, a chat."
    ),
    chat: bool | None = Option(
        None,
        "--chat/--raw",
        help="Whether the prompt is a user's message. By default, if the model has a chat "
        "template.",
    ),
    system: str | None = Option(None, help="A system message, for a chat."),
    template_variables: str = Option(
        "{}",
        metavar="JSON",
        show_default=False,
        help="""Values for the chat template, such as '{"enable_thinking": false}'.""",
    ),
    max_tokens: int = Option(
        64, min=0, help="The most tokens to write. A chat's replies have no limit by default."
    ),
    stop: list[str] | None = Option(None, help="Stops before this text; may be repeated."),
    temperature: float = Option(0, min=0, help="0 takes the likeliest token."),
    top_k: int | None = Option(None, min=1, help="Samples from this many tokens."),
    top_p: float = Option(1, help="Samples from this share of the probability."),
    min_p: float = Option(0, help="Leaves out tokens under this share of the likeliest one's."),
    repetition_penalty: float = Option(1, help="Above 1, makes every token so far less likely."),
    frequency_penalty: float = Option(0, help="Comes off a logit for each use in the reply."),
    presence_penalty: float = Option(0, help="Comes off the logit of each token in the reply."),
    model_sampling: ModelSampling = False,
    seed: int = Option(0, min=0, help="The same seed gives the same text."),
    fresh_seed: bool = Option(False, "--fresh-seed", help="Takes a new seed, and prints it."),
    json_schema: str | None = Option(
        None, metavar="JSON|FILE", help="The reply is JSON that fits this schema."
    ),
    regex: str | None = Option(None, help="The reply matches this regular expression."),
    logprobs: int | None = Option(
        None,
        min=0,
        help="With --json or --prompts, adds each token's log-probability, and those of this many "
        "likeliest tokens.",
    ),
    prompts: Path | None = Option(
        None, help="A file of prompts: one a line, or .csv, .tsv, .jsonl or .parquet; - is stdin."
    ),
    column: Column = None,
    output: Path | None = Option(
        None,
        "--output",
        "-o",
        help="For --prompts: the .jsonl file to write, with a line for each.",
    ),
    restart: Restart = False,
    perplexity: Path | None = Option(
        None, help="Prints the perplexity of this file, in place of a text."
    ),
    draft: Draft = None,
    cache_memory: CacheMemory = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Write text with a language model, chat with it, or measure its perplexity.

    If a job of --prompts is interrupted, run the same command again. It resumes, and gives the same
    bytes.
    """
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    is_interactive = _check_choices(given)
    options = ReplyOptions.of(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        seed=None if fresh_seed else seed,
        stop=stop or (),
        logprobs=logprobs,
        json_schema=None if json_schema is None else _schema(json_schema),
        regex=regex,
        template_variables=_json_object(
            template_variables, "--template-variables", '{"enable_thinking": false}'
        ),
    ).with_seed()
    if fresh_seed:
        log.warning("the seed is %d", options.seed)
    if prompts and output:
        check_output_name(output, ".jsonl")
        check_not_an_input(output, prompts)
    generator = Generator(model, cache_memory, draft, threads=threads, revision=revision)
    if perplexity is not None:
        value = generator.perplexity("\n".join(read_texts(perplexity, column)))
        print_json({"perplexity": value}) if as_json else say(f"perplexity {value:.4f}")
        return
    if model_sampling:
        own = generator.model_sampling
        options = replace(options, **{name: own[name] for name in own.keys() - given})
    needs_chat = system is not None or bool(options.template_variables)
    is_chat = chat if chat is not None else generator.has_chat_template or needs_chat
    if needs_chat and not is_chat:
        option = "--template-variables" if options.template_variables else "--system"
        raise BadParameter(f"{option} is for a chat, and --raw is given")
    start = [] if system is None else [{"role": "system", "content": system}]
    as_prompt = _as_prompt(is_chat, start)
    if is_interactive:
        if not is_chat:
            raise BadParameter("give a PROMPT; a chat needs a chat template, and no --raw")
        hold_chat(generator, start, options, has_limit="max_tokens" in given)
    elif prompts and output:
        with open_texts(prompts, column) as texts:
            with working("reading"):
                job = GenerationJob(generator, texts, as_prompt, options)
            _run_job(job, output, restart, as_json)
    else:
        # A file's or an echo's last line end is no part of the prompt.
        text = _text_of(Path("-")).removesuffix("\n") if prompt == "-" else prompt or ""
        if logprobs is not None:
            print_json(record_of(generator.complete(as_prompt(text), **asdict(options))))
        elif as_json:
            print_json({"text": generator.generate(as_prompt(text), **asdict(options))})
        else:
            print_pieces(generator.stream(as_prompt(text), **asdict(options)))


def _check_choices(given: set[str]) -> bool:
    """Takes the names of the parameters that were given, and returns whether it is a chat."""
    tasks = given & {"prompt", "prompts", "perplexity"}
    for is_wrong, message in (
        (len(tasks) > 1, "give only one of a PROMPT, --prompts and --perplexity"),
        (("prompts" in given) != ("output" in given), "--prompts and --output go together"),
        ("restart" in given and "prompts" not in given, "--restart is for --prompts"),
        ("column" in given and tasks <= {"prompt"}, "--column is for --prompts or --perplexity"),
        ({"seed", "fresh_seed"} <= given, "give --seed or --fresh-seed, not both"),
        (
            {"prompts", "fresh_seed"} <= given,
            "a job could not resume with --fresh-seed; give --seed",
        ),
        ("as_json" in given and not tasks, "--json needs a PROMPT, --prompts or --perplexity"),
        ("logprobs" in given and not given & {"as_json", "prompts"}, "--logprobs needs --json"),
    ):
        if is_wrong:
            raise BadParameter(message)
    return not tasks
