"""From texts to tokens, as transformers and sentence-transformers make them."""

from samebits.data.tokenizer.loading import load_tokenizer, special_tokens
from samebits.data.tokenizer.piecewise import PiecewiseTokenizer
from samebits.data.tokenizer.text_encoder import TextEncoder, Tokens

__all__ = [
    "PiecewiseTokenizer",
    "TextEncoder",
    "Tokens",
    "load_tokenizer",
    "special_tokens",
]
