# Quantizes the routed experts of a mixture-of-experts model and nothing else: the recipe that
# ktransformers users run. Use it with W4A16 or W8A16.

scheme: W4A16
serve: ktransformers

ignore:
  - {match: lm_head, optional: true}
  # Routers
  - {match: 're:.*\.(gate|router|router\.layer)$', optional: true}
  # Attention and linear attention
  - {match: 're:.*\.self_attn\.', optional: true}
  - {match: 're:.*\.linear_attn\.', optional: true}
  # Shared experts and their gate
  - {match: 're:.*\.(shared_experts?|shared_mlp)\.', optional: true}
  - {match: 're:.*\.shared_expert_gate$', optional: true}
  # Layers without experts, such as the first `first_k_dense_replace`
  - {match: 're:.*\.mlp\.(gate|up|gate_up|down)_proj$', optional: true}
  # Whatever else is not a routed expert
  - {match: 're:(?!.*\.experts\.)', optional: true}
