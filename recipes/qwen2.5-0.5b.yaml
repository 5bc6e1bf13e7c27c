model: Qwen/Qwen2.5-0.5B-Instruct
gptq:
  bits: 4
  group_size: 128
