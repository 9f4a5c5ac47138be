"""Quantizing a model's file: what is chosen for each layer, from which data, and the search."""
