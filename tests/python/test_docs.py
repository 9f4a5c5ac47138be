import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import decoders
import families
import samebits as sb
import tiny
from pages import run_examples
from support import MINILM, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# test_ray.py runs that page, on its own instance of Ray.
WITH_EXAMPLES = [page for page in PAGES if "```" in page.read_text() and page.name != "ray.md"]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """A folder goes before a Hugging Face name, so tiny models stand in for the published ones."""
    folder = tmp_path_factory.mktemp("docs")
    sb.quantize_model(tiny.encoder(folder / MINILM), folder / "minilm-int8")
    tiny.classifier(folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    tiny.classifier(folder / "cross-encoder/ms-marco-MiniLM-L6-v2", ["LABEL_0"])
    families.save("bert", tagger := folder / "dslim/bert-base-NER", "ForTokenClassification")
    (tagger / "tokenizer_config.json").unlink()  # BERT's own class gives token types
    tiny.image_classifier(folder / "microsoft/resnet-50")
    tiny.image_classifier(folder / "timm/resnet18.a1_in1k")
    context = {"max_position_embeddings": 1000}
    decoders.save("llama", folder / "HuggingFaceTB/SmolLM2-135M-Instruct", sizes=context)
    # Large enough for its graph to take a small share of its bits.
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    decoders.save("llama", folder / "HuggingFaceTB/SmolLM2-360M-Instruct", sizes=sizes)
    texts = tiny.texts(40)
    (folder / "texts.txt").write_text("\n".join(texts))
    records = "\n".join(json.dumps({"text": text}) for text in texts)
    (folder / "texts.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    parquet.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    (folder / "pairs.csv").write_text("question,answer\nWhen?,At seven.\n")
    (folder / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    for name in ("photo.jpg", "photos/a.png"):
        Image.fromarray(pixels).save(folder / name)
    return folder


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, readers_files, tmp_path, monkeypatch, export_cache):
    if page.name != "README.md":  # which runs as it stands, on the real model
        shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def anchors_of(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page, name)
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(map(Path, listed)) == [page.relative_to(ROOT) for page in PAGES[1:]]
