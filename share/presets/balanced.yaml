# 8 bits for attention and shared experts, which every token uses, and 4 for the rest. In a
# mixture-of-experts model that costs few bytes. Modules that servers fuse stay alike.

scheme: W4A16

rules:
  # The prefixes are those of decoders, so that vision towers stay as they are.
  - match: 're:((language_|text_)?model\.|backbone\.)*layers\.\d+\.((self_|linear_)?attn\.|conv\.|mixer\.([qkvo]|in|out)_proj)'
    scheme: W8A16
    optional: true
  - match: 're:((language_|text_)?model\.|backbone\.)*layers\.\d+\..*\.shared_experts?\.'
    scheme: W8A16
    optional: true
