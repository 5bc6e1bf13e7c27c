"""Tiny random models, with norms and biases that matter."""

import io
import json
from functools import cache

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from wq.calibration.documents import BUILTIN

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
    config = transformers.AutoConfig.for_model(model_type, **{**SHARED, **CONFIGS[model_type], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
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
