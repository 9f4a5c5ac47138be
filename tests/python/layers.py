"""One of each of PyTorch's layers that samebits quantizes, with an input for it."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


def mixture(family="mixtral", **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 257, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **heads, num_local_experts=4, num_experts_per_tok=2, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _experts(family):
    experts = mixture(family).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    scores, chosen = torch.randn(7, 3).topk(2)  # the last expert gets no token
    return experts, (torch.randn(7, 32), chosen, scores.softmax(-1)), {}


def _attention(**options):
    layer = nn.MultiheadAttention(16, 2, kdim=12, vdim=8, add_bias_kv=True, add_zero_attn=True)
    masks = {
        "key_padding_mask": torch.tensor([[False] * 4, [False, False, True, True]]),
        "attn_mask": torch.rand(4, 3, 4) < 0.3,
    }
    return (
        layer,
        (torch.randn(3, 2, 16), torch.randn(4, 2, 12), torch.randn(4, 2, 8)),
        masks | options,
    )


def _self_attention():
    x, layer = torch.randn(2, 5, 16), nn.MultiheadAttention(16, 4, batch_first=True)
    nn.init.normal_(layer.in_proj_bias)
    return layer, (x, x, x), {"need_weights": False, "attn_mask": torch.randn(5, 5)}


def _packed_lstm():
    layer = nn.LSTM(6, 8, 2, bidirectional=True, proj_size=5)
    x = pack_padded_sequence(torch.randn(4, 3, 6), [2, 4, 3], enforce_sorted=False)
    return layer, (x, (torch.randn(4, 3, 5), torch.randn(4, 3, 8))), {}


def _bags(mode, **options):
    weights = {"per_sample_weights": torch.randn(6)} if mode == "sum" else {}
    ids, offsets = torch.tensor([1, 2, 4, 2, 8, 0]), torch.tensor([0, 2, 2, 6])
    return nn.EmbeddingBag(9, 16, mode=mode, **options), (ids, offsets), weights


def _plain(make, *shape, **options):
    return lambda: (make(), (torch.randn(shape),), options)


_MAKERS = {
    "linear": _plain(lambda: nn.Linear(16, 5), 2, 3, 16),
    "conv3d": _plain(lambda: nn.Conv3d(4, 6, (2, 3, 2), (1, 2, 1), 1, groups=2), 2, 4, 3, 5, 4),
    "transposed 1d": _plain(lambda: nn.ConvTranspose1d(4, 3, 2, 3, 2, dilation=1), 2, 4, 6),
    "transposed 2d": _plain(
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2, dilation=(1, 2)),
        *(2, 4, 3, 4),
        output_size=(6, 9),
    ),
    "table": lambda: (
        nn.Embedding(9, 16, padding_idx=2),
        (torch.tensor([[1, 2, 8], [1, 0, 3]]),),
        {},
    ),
    "bags": lambda: _bags("sum", include_last_offset=True),
    "padded bags": lambda: _bags("mean", padding_idx=2),
    "attention": lambda: _attention(average_attn_weights=False),
    "self-attention": _self_attention,
    "lstm": _packed_lstm,
    "gru": _plain(lambda: nn.GRU(6, 8, batch_first=True), 2, 4, 6),
    "rnn": _plain(lambda: nn.RNN(6, 8, nonlinearity="relu", bias=False), 4, 6),
    "lstm cell": lambda: (nn.LSTMCell(6, 8), (torch.randn(3, 6), tuple(torch.randn(2, 3, 8))), {}),
    "gru cell": lambda: (nn.GRUCell(6, 8), (torch.randn(6), torch.randn(8)), {}),
    "experts": lambda: _experts("mixtral"),
    "transposed experts": lambda: _experts("gpt_oss"),
}
NAMES = list(_MAKERS)


def make(name):
    """A layer in eval mode, and a function that calls it or one like it and lists the outputs."""
    torch.manual_seed(0)
    layer, arguments, options = _MAKERS[name]()

    def call(own):
        leaves = torch.utils._pytree.tree_leaves(own(*arguments, **options))
        return [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]

    call.arguments, call.options = arguments, options
    return layer.eval(), call
