"""Operators that run at once, on arrays and QTensors."""
