"""The options that several commands have."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX or GGUF file, a folder, or a Hugging Face name.")
]
Revision = Annotated[
    str | None, Option(help="Pins a Hugging Face model to a commit, tag or branch.")
]
Threads = Annotated[
    int | None,
    Option(
        min=1, help="How many threads; by default SAMEBITS_THREADS, or one for each usable CPU."
    ),
]
Column = Annotated[
    str | None,
    Option(help="The column of a CSV, TSV, JSON Lines or Parquet file that holds the texts."),
]
MaxLength = Annotated[
    int | None, Option(help="Overrides the number of tokens at which texts are cut.")
]
Prompt = Annotated[str | None, Option(help="Text to put before each text, or before each pair.")]
PromptName = Annotated[str | None, Option(help="One of the prompts in the model's config.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="The most inputs to compute at once. It changes no result.")
]
CacheMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The most memory for a language model's cache, such as 4GB. By default 1GiB, or one "
        "whole context if that is more. It changes no result.",
    ),
]
Draft = Annotated[
    str | None,
    Option(
        metavar="lookup|MODEL",
        help="Speculates from the text so far, or with a smaller model. It changes no result.",
    ),
]
ModelSampling = Annotated[
    bool,
    Option(
        "--model-sampling",
        help="Takes the sampling settings that are not given from the model's "
        "generation_config.json.",
    ),
]
Restart = Annotated[
    bool, Option("--restart", help="Discards what a stopped run left, and starts again.")
]
Json = Annotated[bool, Option("--json", help="Prints the result as JSON.")]
