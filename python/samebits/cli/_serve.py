import sys

from typer import Argument, Option

from samebits.cli._options import CacheMemory, Draft, ModelSampling, Threads


def serve(
    models: list[str] = Argument(
        metavar="MODEL...",
        help="Language models, embedders and rerankers. Each is served under its folder's or its "
        "repository's name.",
    ),
    host: str = Option("127.0.0.1", help="The address to listen on; 0.0.0.0 is every one."),
    port: int = Option(8000, min=0, max=65535, help="The port; 0 takes a free one."),
    api_key: str | None = Option(
        None,
        envvar="SAMEBITS_API_KEY",
        show_envvar=True,
        help="Requests must then have the header 'Authorization: Bearer KEY'.",
    ),
    model_sampling: ModelSampling = False,
    draft: Draft = None,
    cache_memory: CacheMemory = None,
    threads: Threads = None,
) -> None:
    """Serve models through OpenAI's interface, with the same answers under any load."""
    try:
        from samebits.serve import create_app
        from samebits.serve.running import listening, run_server
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    with listening(host, port) as listener:
        app = create_app(
            models,
            api_key=api_key,
            model_sampling=model_sampling,
            draft=draft,
            cache_memory=cache_memory,
            threads=threads,
        )
        run_server(app, listener, has_key=api_key is not None)
