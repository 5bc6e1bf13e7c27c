model: facebook/opt-125m
calibration: {data: c4, samples: 128, seq_len: 512}
gptq:
  bits: 4
  group_size: 128
  sym: false
