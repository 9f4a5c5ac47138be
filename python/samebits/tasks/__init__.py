"""Embedding, classifying and generating."""
