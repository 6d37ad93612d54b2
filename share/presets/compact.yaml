# 3 bits for feed-forward blocks and experts, which hold most of the weights, and 4 for attention.
# transformers and vLLM load it; SGLang has no kernels for 3 bits.

scheme: W3A16

rules:
  - {match: 're:model\.layers\.\d+\.(self_attn|linear_attn)\.', scheme: W4A16, optional: true}
