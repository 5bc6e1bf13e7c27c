model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
gptq:
  bits: 4
  group_size: 128
