"""Bytes, wherever they are: finding files, and reading ranges of them."""
