model: HuggingFaceTB/SmolLM2-135M-Instruct
gptq:
  bits: 4
  group_size: 64  # 128 does not divide its width of 576
