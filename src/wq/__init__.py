"""Weight-only quantization of language models."""

__version__ = "0.1.0"
