"""A random Llama with SmolLM2's tokenizer: tiny|1b FOLDER."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {"tiny": (2, 256, 512, 4, 2), "1b": (22, 2048, 5632, 32, 4)}  # the second is TinyLlama's

size, folder = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokens = {key: getattr(tokenizer, key) for key in ("vocab_size", "bos_token_id", "eos_token_id")}
config = LlamaConfig(**dict(zip(KEYS, SHAPES[size], strict=True)), **tokens, tie_word_embeddings=True)
torch.manual_seed(0)
AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
tokenizer.save_pretrained(folder)
