"""From texts to tokens, as transformers and sentence-transformers make them."""

from samebits.data.tokenizer.loading import has_tokenizer, load_tokenizer, special_tokens
from samebits.data.tokenizer.piecewise import PiecewiseTokenizer
from samebits.data.tokenizer.text_encoder import TextEncoder, Tokens

__all__ = [
    "PiecewiseTokenizer",
    "TextEncoder",
    "Tokens",
    "has_tokenizer",
    "load_tokenizer",
    "special_tokens",
]
