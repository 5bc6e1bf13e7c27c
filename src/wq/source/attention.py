"""Causal attention from plain matrix products, which on a CPU is up to three times as fast as torch's fused kernel."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAMES = {torch.bfloat16: "wq_bfloat16", torch.float32: "wq_float32"}  # by the type of the scores
CHUNK = 64  # queries at a time: their scores stay in the cache, and most of the masked half is never computed


def use_chunked_attention(block: nn.Module, scores: torch.dtype) -> None:
    for module in block.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "_attn_implementation", None) == "sdpa":
            module.config = config = copy.copy(config)
            config._attn_implementation_internal = NAMES[scores]


def _attend(
    dtype: torch.dtype,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query: [windows, heads, tokens, size]; key and value have fewer heads. Returns [windows, tokens, heads, size]."""
    plain = attention_mask is None and options.get("position_bias") is None and options.get("is_causal") is not False
    if not plain or not getattr(module, "is_causal", True) or key.shape[2] != query.shape[2]:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    windows, _, tokens, size = query.shape
    groups = key.shape[1]
    query = (query.to(dtype) * (options.get("scaling") or size**-0.5)).unflatten(1, (groups, -1))
    output = value.new_empty(windows, tokens, groups, query.shape[2], value.shape[-1])
    if dtype == torch.bfloat16:
        key = key - key.mean(2, keepdim=True)  # it cancels in the softmax, and in some models would swamp the scores
        value = value.to(dtype)
    key, value = (tensor.flatten(0, 1).contiguous() for tensor in (key.to(dtype), value))
    future = query.new_full((CHUNK, CHUNK), -torch.inf).triu(1)
    for start in range(0, tokens, CHUNK):
        end = min(start + CHUNK, tokens)
        count = end - start
        scores = torch.bmm(query[:, :, :, start:end].reshape(windows * groups, -1, size), key[:, :end].mT)
        scores.view(-1, count, end)[:, :, start:] += future[:count, :count]
        mixed = torch.bmm(scores.softmax(-1).to(value.dtype), value[:, :end])
        output[:, start:end] = mixed.view(windows, groups, -1, count, value.shape[-1]).permute(0, 3, 1, 2, 4)
    return output.flatten(2, 3), None


for _dtype, _name in NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _dtype))
