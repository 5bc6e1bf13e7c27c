"""Runs in llm-awq's own Python, which has nothing of wq's: REQUEST.json. It searches, and then packs."""

import json
import sys
import types
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def keep_on_cpu() -> None:
    """llm-awq moves things to CUDA unasked, though neither its search nor its packing needs a GPU."""

    def redirected(move: Any) -> Any:
        return lambda self, *args, **kwargs: move(
            self, *("cpu" if str(a) == "cuda" else a for a in args[:1]), *args[1:], **kwargs
        )

    for kind in (torch.Tensor, torch.nn.Module):
        setattr(kind, "cuda", lambda self, *_, **__: self)  # noqa: B010
        setattr(kind, "to", redirected(kind.to))  # noqa: B010


def main(request: dict[str, Any]) -> None:
    sys.path.insert(0, request["checkout"])
    sys.modules["awq_inference_engine"] = types.ModuleType("awq_inference_engine")  # its kernels only serve inference
    calibration: Any = types.ModuleType("awq.utils.calib_data")
    calibration.get_calib_dataset = lambda **_: [torch.tensor(request["windows"])]
    sys.modules[calibration.__name__] = calibration
    on_gpu = request["cuda"] and torch.cuda.is_available()
    if not on_gpu:
        keep_on_cpu()

    from awq.quantize import pre_quant
    from awq.quantize.quantizer import real_quantize_model_weight

    # It tests for this class even when its import has failed for want of the CUDA kernels.
    vars(pre_quant).setdefault("LlavaLlamaForCausalLM", type("Absent", (), {}))

    def load(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(request["model"], torch_dtype=dtype, use_cache=False).eval()

    settings = {"zero_point": True, "q_group_size": request["group_size"]}
    search = pre_quant.run_awq(
        load(torch.float16 if on_gpu else getattr(torch, request["cpu_dtype"])), None, 4, settings
    )
    # Its packer finds the codes again by dividing, and in bf16 that can give 16, which spills into the next code.
    model = load(torch.float16)
    pre_quant.apply_awq(model, search)
    real_quantize_model_weight(model, 4, settings)
    torch.save(model.cpu().state_dict(), request["output"])


main(json.loads(Path(sys.argv[1]).read_text()))
