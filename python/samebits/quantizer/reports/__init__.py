"""Measuring what a quantized model loses, and showing it."""
