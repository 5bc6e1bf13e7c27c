"""GGUF files: their header, their blocks, and where a model's tensors lie in them."""
