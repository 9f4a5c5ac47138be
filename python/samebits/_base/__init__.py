"""Errors, arrays and files: what every other package uses."""
