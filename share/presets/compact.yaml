# 3 bits for feed-forward blocks and experts, which hold most of the weights, and 4 for attention.
# transformers and vLLM load it; SGLang has no kernels for 3 bits.

scheme: W3A16

rules:
  # The prefixes are those of decoders, so that vision towers stay as they are.
  - match: 're:((language_|text_)?model\.|backbone\.)*layers\.\d+\.((self_|linear_)?attn\.|conv\.|mixer\.([qkvo]|in|out)_proj)'
    scheme: W4A16
    optional: true
