"""Small random models of the encoder family, as PyTorch's two exporters write them."""

from collections import Counter

import torch
import transformers

from support import normal, operators, token_feeds

LAYERS = 2
_SIZES = {"hidden_size": 48, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_TEXT = _SIZES | {"vocab_size": 99, "intermediate_size": 80, "max_position_embeddings": 64}
_IMAGE = _SIZES | {"image_size": 32, "patch_size": 8}
_FAMILIES = {
    "bert": ("BertModel", _TEXT),
    "ner": ("BertForTokenClassification", _TEXT | {"num_labels": 9}),
    "cross-encoder": ("BertForSequenceClassification", _TEXT | {"num_labels": 1}),
    "roberta": ("RobertaModel", _TEXT),
    "xlm-roberta": ("XLMRobertaModel", _TEXT),
    "mpnet": ("MPNetModel", _TEXT),
    "distilbert": ("DistilBertModel", _SIZES | {"vocab_size": 99, "hidden_dim": 80}),
    "dinov2": ("Dinov2Model", _IMAGE),
    "vit": ("ViTForImageClassification", _IMAGE | {"intermediate_size": 80}),
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def random_model(family, attention="eager"):
    torch.manual_seed(0)
    name, sizes = _FAMILIES[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(attn_implementation=attention, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def feeds_for(model, lengths, seed=0):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": normal(len(lengths), 3, 32, 32, seed=seed)}
    feeds = token_feeds(lengths, seed=seed)
    if model.config.model_type != "bert":
        del feeds["token_type_ids"]
    return feeds


def export(model, feeds, path, dynamo, opset, axes="shared"):
    """`axes` is fixed, shared (all inputs name them alike) or unnamed."""
    named = [{0: "batch", 1: "tokens"} if x.ndim == 2 else {0: "batch"} for x in feeds.values()]
    free = named if axes == "shared" else [list(each) for each in named]
    options = {"dynamic_axes": dict(zip(feeds, free, strict=True))}
    if dynamo:
        options = {"dynamic_shapes": (tuple(free),)}
    torch.onnx.export(
        _FirstOutput(model, list(feeds)).eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        output_names=["output"],
        dynamo=dynamo,
        opset_version=opset,
        verbose=False,
        **({} if axes == "fixed" else options),
    )
    return path


def assert_fully_fused(session, layers, notes=(), reads_first_token=False):
    nodes = session._core.nodes()
    counts = Counter(op for op, *_ in nodes)
    linears = Counter((*fused, count) for op, _, _, fused, count in nodes if op == "Linear")
    assert (counts["Attention"], counts["LayerNormalization"]) == (layers, 2 * layers + 1)
    precisions = {op: precision for op, _, precision, *_ in session._core.nodes()}
    is_integer = any(node[0] == "Linear" and node[2] == "int8" for node in session._core.nodes())
    assert precisions["Attention"] == ("int16" if is_integer else "float32")
    gelu = "CoarseGelu" if is_integer else "Gelu"
    # Where only the first token is read, the last layer's query is a product of its own.
    assert linears[*notes, "bias", 2] == int(reads_first_token)
    assert linears[*notes, "bias", 3] == layers - reads_first_token
    assert linears[*notes, "bias", gelu, 1] == layers
    assert linears[*notes, "bias", "residual", 1] == 2 * layers
    assert not counts.keys() & {"MatMul", "Softmax", "Erf", "Gelu", "CoarseGelu", "ReduceMean"}
    # Patches and position biases are transposed once, before the layers.
    first = next(index for index, (op, *_) in enumerate(nodes) if op == "Attention")
    assert "Transpose" not in operators(session)[first:]
    assert session._core.near_misses() == []
