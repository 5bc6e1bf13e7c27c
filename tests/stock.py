"""Artifacts through their stock loaders."""

import json
from pathlib import Path

import tiny
import torch
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from wq.architectures import IN_EXPERT
from wq.source.skeleton import auto_class

IDS = torch.randint(tiny.VOCABULARY, (2, 48), generator=torch.Generator().manual_seed(0))


def from_pretrained(folder, **options):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def load(folder):
    if json.loads(Path(folder, "wq.json").read_text())["loader"] == "gptqmodel":
        from gptqmodel import GPTQModel

        return GPTQModel.load(str(folder), device="cpu").model
    return from_pretrained(folder, device_map="cpu")


def with_weights(source, weights):
    model = from_pretrained(source, dtype=torch.float32)
    for name, weight in weights.items():
        if expert := IN_EXPERT.match(name.removesuffix(".weight")):
            fused, number = model.get_submodule(expert[1]), int(expert[2])
            parts = (*fused.gate_up_proj.data[number].chunk(2), fused.down_proj.data[number])
            parts[("gate_proj", "up_proj", "down_proj", "w1", "w3", "w2").index(expert[3]) % 3].copy_(weight)
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        model.get_parameter(name).data = (
            weight.float().T if isinstance(owner, Conv1D) and weight.ndim == 2 else weight.float()
        )
    return model


@torch.no_grad()
def assert_stock_logits_match(folder, source, meant):
    """Stock kernels may compute in 16 bits, which moves logits by a few percent; a wrong code or zero does far more."""
    assert meant
    expected, found = with_weights(source, meant)(IDS).logits, load(folder)(IDS).logits.float()
    assert (found - expected).norm() / expected.norm() < 0.04


@torch.no_grad()
def kl_to_source(folder, source, ids):
    models = from_pretrained(source), load(folder)
    p, q = (model(ids).logits[:, :-1].float().log_softmax(-1) for model in models)
    return (p.exp() * (p - q)).sum(-1).mean().item()
