"""Adds a vector to each row of Parquet files, on the Ray cluster of RAY_ADDRESS or a local one."""

import argparse
from pathlib import Path

import ray

import samebits.ray


def location(name: str) -> str:
    """Makes a local path absolute, since Ray's workers may have another working folder."""
    return name if "://" in name else str(Path(name).absolute())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, or a folder that every machine has")
    parser.add_argument("source", type=location, help="a Parquet file, or a folder of them")
    parser.add_argument("output", type=location, help="a new folder")
    parser.add_argument("--column", default="text", help="the column that holds the texts")
    parser.add_argument("--workers", type=int, help="by default, as many as Ray sees fit")
    arguments = parser.parse_args()

    rows = ray.data.read_parquet(arguments.source)
    embedded = samebits.ray.embed(
        rows, arguments.model, arguments.column, workers=arguments.workers
    )
    # By default Ray adds to a folder, so a second run would double every row.
    embedded.write_parquet(arguments.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
