"""Models that take milliseconds to make and to run, with no PyTorch."""

import json

import onnx
import tokenizers

from support import build, normal

WORDS = (
    "[UNK] [CLS] a an the ferry heron pond leaves waited at of edge seven ok 0 1 2 3 4 5 6 7 8 9"
)
_INPUTS = "(int64[b, t] input_ids, int64[b, t] attention_mask, int64[b, t] token_type_ids)"


def _save(folder, model, **config):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    splitters = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = splitters.Sequence([splitters.Whitespace(), splitters.Digits(True)])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 24, **config}))
    return folder


def encoder(folder, size=32, seed=0):
    text = f"""{_INPUTS} => (float[b, t, {size}] last_hidden_state) {{
        rows = Gather(table, input_ids)
        mixed = MatMul(rows, weight)
        last_hidden_state = Tanh(mixed)
    }}"""
    table = normal(len(WORDS.split()), 64, seed=seed)
    return _save(folder, build(text, table=table, weight=normal(64, size, seed=seed) / 8))


def classifier(folder, labels=("NEGATIVE", "POSITIVE")):
    text = f"""{_INPUTS} => (float[b, {len(labels)}] logits) {{
        rows = Gather(table, input_ids)
        flat = Cast<to = 1>(attention_mask)
        mask = Unsqueeze(flat, last)
        real = Mul(rows, mask)
        sizes = Abs(real)
        largest = ReduceMax<keepdims = 0>(sizes, tokens)
        logits = MatMul(largest, weight)
    }}"""
    weights = {"table": normal(len(WORDS.split()), 32), "weight": normal(32, len(labels)) / 8}
    model = build(text, last=[2], tokens=[1], **weights)
    return _save(folder, model, id2label=dict(enumerate(labels)))


def image_classifier(folder):
    text = """(float[b, 3, 16, 16] pixel_values) => (float[b, 6] logits) {
        edges = Conv(pixel_values, filters)
        active = Relu(edges)
        pooled = GlobalAveragePool(active)
        flat = Flatten(pooled)
        logits = MatMul(flat, weight)
    }"""
    folder.mkdir(parents=True)
    model = build(text, filters=normal(32, 3, 3, 3), weight=normal(32, 6) / 8)
    onnx.save(model, folder / "model.onnx")
    recipe = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe))
    return folder


def texts(count):
    """Of several lengths; every 100th is longer than the models take."""
    return [
        f"{index} " + "the ferry " * (index % 7 if index % 100 else 20) for index in range(count)
    ]
