"""GGUF, the file that llama.cpp runs: a model's settings, tokenizer and weights in one."""
