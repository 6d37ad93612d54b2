"""Small random models of every family, built and saved by transformers."""

import copy
from pathlib import Path

from support import needs, tokens

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": tokens.VOCABULARY,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
GRANITE_SCALARS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.5,
}

DENSE = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "granite": GRANITE_SCALARS,
    "glm4": {"head_dim": 32},
    "gemma3": {
        "head_dim": 64,
        "query_pre_attn_scalar": 96,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {},
}
MOE = {
    "mixtral": LOCAL_EXPERTS,
    "qwen2_moe": {**QWEN_EXPERTS, "shared_expert_intermediate_size": 128},
    "qwen3_moe": {**QWEN_EXPERTS, "head_dim": 64, "norm_topk_prob": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "granitemoe": {**LOCAL_EXPERTS, **GRANITE_SCALARS},
    "glm4_moe": {**GROUPED_EXPERTS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": {
        **GROUPED_EXPERTS,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LATENT = {key: value for key, value in MOE["deepseek_v3"].items() if key not in GROUPED_EXPERTS}
MISTRAL_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
# These are not yet written as GGUF.
RECENT = {
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3_next": {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3_vl": {"head_dim": 32},
    "qwen3_vl_moe": {**QWEN_EXPERTS, "head_dim": 32},
    # As the E2B and E4B: inputs for each layer, and two layers that read earlier ones' keys.
    "gemma4": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": 2 * GEMMA4["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": tokens.VOCABULARY,
    },
    "gemma4_moe": {
        **GEMMA4,
        **KEYS_AS_VALUES,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified": {**GEMMA4, **KEYS_AS_VALUES},
    "muse_glimmer": {"head_dim": 32, "sliding_window": 24},
    "glm4_moe_lite": {**GROUPED_EXPERTS, **LATENT},
    "ministral3": {"head_dim": 32, "rope_parameters": MISTRAL_YARN},
    "mistral4": {**GROUPED_EXPERTS, **LATENT, "rope_parameters": MISTRAL_YARN},
    "gpt_oss": {**LOCAL_EXPERTS, "head_dim": 32, "sliding_window": 24},
}
# quench has no forward pass for these.
DATA_FREE = {"ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64, "moe_layer_start_index": 0}}
FAMILIES = {**DENSE, **MOE, **RECENT, **DATA_FREE}

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
}
SIGLIP = {**TOWER, "image_size": 32, "patch_size": 8}
# Each wrapper's model_type, and the rest of its config.
WRAPPERS = {
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
    "qwen3_vl": {"vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0]}},
    "gemma4": {
        "vision_config": {
            **TOWER,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 16,
        }
    },
    "muse_glimmer": {"vision_config": TOWER, "out_hidden_size": 128, "projector_hidden_size": 32},
    "mistral3": {"vision_config": {**SIGLIP, "model_type": "pixtral", "head_dim": 16}},
    "llava": {"vision_config": {**SIGLIP, "model_type": "clip_vision_model"}},
    "smolvlm": {"vision_config": SIGLIP},
}
# The wrapper in which a family is published.
PUBLISHED_IN = {
    **{name: name for name in WRAPPERS},
    "gemma4_moe": "gemma4",
    "ministral3": "mistral3",
    "mistral4": "mistral3",
}
STACKED = {"qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe"}


def model_type(family):
    """Of the decoder."""
    name = family.replace("gemma4_moe", "gemma4")
    return f"{name}_text" if name.startswith(("gemma", "muse", "qwen3_5", "qwen3_vl")) else name


def rope(kind, **parameters):
    """The config change for a RoPE scaling: build(folder, "llama", **rope("linear", factor=2.))."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


def randomize(model):
    """Leaves no gain at one and no bias at zero, so that omitting any of them shows."""
    torch = needs.module("torch")
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))  # from long memories to short ones
        elif ("norm" in name or "scal" in name) and tensor.ndim == 1:
            tensor += 0.3 * noise  # around 1, or around 0 where the gain is 1 + w
        elif tensor.ndim <= 1 or name.endswith("bias") or "embed_tokens" in name:
            tensor.copy_(0.2 * noise)
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
        if name.endswith("self_attn.q_norm.weight") and "gemma4" in model.config.model_type:
            tensor *= len(tensor) ** -0.5  # its scores are not scaled, so training has done that


def build(
    folder, family, *, dtype="bfloat16", sharded=False, fused=False, wrapper=None, seed=0, **changes
):
    """`changes` are config keys. `fused` saves experts in 3-D, as transformers holds them."""
    torch, transformers = needs.module("torch"), needs.module("transformers")
    torch.manual_seed(seed)
    settings = copy.deepcopy({**COMMON, **FAMILIES[family], **changes})
    config = transformers.AutoConfig.for_model(model_type(family), **settings)
    kind, fused = transformers.AutoModelForCausalLM, fused or family in STACKED
    if wrapper := wrapper or PUBLISHED_IN.get(family):
        outer = {
            **copy.deepcopy(WRAPPERS[wrapper]),
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
        config = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), **outer)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=getattr(torch, dtype))
    randomize(model)
    model.save_pretrained(
        folder, max_shard_size="200KB" if sharded else "1GB", save_original_format=not fused
    )
    tokens.write_tokenizer(Path(folder))
    return Path(folder)
