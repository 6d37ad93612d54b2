method: gptq
bits: 8
damp: 0.05
calib: ids.jsonl
samples: 4
seq-len: 32
