"""Quantizes MiniLM, embeds sentences, and compares size, speed, accuracy and bytes."""

import hashlib
import statistics
import sys
import time
from pathlib import Path

import samebits as sb

MODEL = "Xenova/all-MiniLM-L6-v2"
OUTPUT = Path("build/demo/minilm-int8")
SENTENCES = [
    "The ferry to the island leaves at seven.",
    "A boat departs for the island early in the morning.",
    "Knead the dough until it stops sticking to the table.",
    "Interest rates were left unchanged for the third month in a row.",
    "My laptop will not wake up after the latest update.",
    "Glaciers carve valleys as they creep downhill under their own weight.",
    "She scored twice in the last ten minutes, and the home crowd went quiet.",
    "Please return the signed form by Friday.",
]


def sentences_per_second(embedder: sb.Embedder) -> float:
    texts = SENTENCES * 8
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        embedder.encode(texts)
        seconds.append(time.perf_counter() - start)
    return len(texts) / statistics.median(seconds)


def main() -> None:
    print(f"Quantizing {MODEL} into {OUTPUT}")
    report = sb.quantize_model(MODEL, OUTPUT)
    before, after = report.input_bytes / 1e6, report.output_bytes / 1e6
    print(f"\nsize    {before:.1f} MB float, {after:.1f} MB int8 ({after / before:.1%})")

    original = sb.Embedder(MODEL, pooling="mean")
    quantized = sb.Embedder(OUTPUT, pooling="mean")
    slow, fast = sentences_per_second(original), sentences_per_second(quantized)
    print(f"speed   {slow:.0f} sentences/s float, {fast:.0f} int8 ({fast / slow:.1f}x)")

    vectors = quantized.encode(SENTENCES)
    cosines = (vectors * original.encode(SENTENCES)).sum(axis=1)
    print(f"cosine  to float: mean {cosines.mean():.5f}, worst {cosines.min():.5f}\n")

    digests = set()
    for backend in sb.backends():
        for threads in (1, 2, 5):
            embedder = sb.Embedder(OUTPUT, pooling="mean", backend=backend, threads=threads)
            digest = hashlib.sha256(embedder.encode(SENTENCES).data).hexdigest()[:16]
            print(f"digest  {digest}  {backend}, threads={threads}")
            digests.add(digest)
    if len(digests) > 1:
        sys.exit("error: the digests differ")

    nearest = 1 + int((vectors[1:] @ vectors[0]).argmax())
    print(f'\nNearest to "{SENTENCES[0]}"\n        is "{SENTENCES[nearest]}"')


if __name__ == "__main__":
    try:
        main()
    except sb.Error as error:
        sys.exit(f"error: {error}")
