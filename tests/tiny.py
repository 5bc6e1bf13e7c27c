"""Tiny random models, with norms and biases that matter."""

import copy
import io
import json
from functools import cache

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from wq.calibration.documents import BUILTIN
from wq.source.skeleton import auto_class

PROSE = (BUILTIN / "calibration" / "prose.txt").read_text(encoding="utf-8")
VOCABULARY = 512
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"

SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 128}
DECODER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {**DECODER, "intermediate_size": 256, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GATED,
    "qwen2": {**GATED, "tie_word_embeddings": True},
    "opt": {**DECODER, "ffn_dim": 256, "word_embed_proj_dim": 128},
    "gpt2": DECODER,
    "mistral": {**GATED, "sliding_window": 16},
    "qwen3": {**GATED, "head_dim": 64},
    "gemma2": {**GATED, "head_dim": 32, "sliding_window": 16},
    "gemma3_text": {
        **GATED,
        "head_dim": 32,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {**GATED, "pad_token_id": 2},
    "gpt_neox": {**DECODER, "intermediate_size": 256},
    "qwen3_5_text": {
        **GATED,
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mixtral": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**GATED, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "image_size": 28,
}
OTHER_CONFIGS = {
    "olmo2": {**GATED, "pad_token_id": 2},  # in no table of wq's
    **dict.fromkeys(("falcon", "mpt"), DECODER),
    "nanochat": GATED,
    "qwen3_5_moe_text": {
        **CONFIGS["qwen3_5_text"],
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "gpt_oss": {**GATED, "head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
}
SEEING = {
    "gemma3": {
        "text_config": SHARED | CONFIGS["gemma3_text"],
        "vision_config": VISION | {"patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "llava": {
        "text_config": SHARED | GATED | {"model_type": "llama"},
        "vision_config": VISION | {"patch_size": 14, "model_type": "clip_vision_model"},
    },
    "qwen3_5": {
        "text_config": SHARED | CONFIGS["qwen3_5_text"],
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "depth": 3,
            "out_hidden_size": 128,
        },
    },
}


@cache
def tokenizer():
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator([PROSE], trainer)
    model.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def build(model_type="llama", dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    settings = SEEING.get(model_type) or SHARED | (CONFIGS | OTHER_CONFIGS)[model_type]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    model = auto_class(config).from_config(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim > 1:
                tensor.normal_(0, 0.06)
            elif name.endswith("bias"):
                tensor.normal_(0, 0.1)
            else:
                tensor.add_(torch.randn_like(tensor).mul(0.5).exp() - 1)
    return model.to(dtype)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def save_pickled(model, folder, **options):
    """As OPT-125M is published: one .bin, with the tied head stored too."""
    save(model, folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)
    return folder


@cache
def sentencepiece_model():
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=trained,
        vocab_size=VOCABULARY,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_digits=True,
        bos_id=0,
        eos_id=1,
        unk_id=2,
        minloglevel=2,
    )
    return trained.getvalue()


def save_sentencepiece(model, folder):
    """With a tokenizer laid out as TinyLlama's is."""
    model.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
    )
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True, "chat_template": template}
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special))
    return folder
