# One section for each command: wq gptq smollm2, wq gguf smollm2, and so on.
model: HuggingFaceTB/SmolLM2-135M-Instruct
ptq:
  ignore: []  # TorchAO's int8 by default; `bits: 4` packs instead
gptq:
  bits: 4
  group_size: 64  # 128 does not divide its width of 576
awq:
  bits: 4
  group_size: 64
gguf:
  type: Q4_K_M
