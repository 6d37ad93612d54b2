"""Small random models of every family, built and saved by transformers."""

import copy
import json
import re
import shutil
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
# An indexer that hides most keys, in samples of the tests' lengths.
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 16}
SPARSE_LATENT = {**GROUPED_EXPERTS, **LATENT, **INDEXER}
NEMOTRON = {
    "layers_block_type": ["mamba", "moe", "attention", "mlp"],
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "n_routed_experts": 4,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
LFM2 = {"layer_types": ["conv", "full_attention"]}
SLIDING_AND_FULL = {
    "head_dim": 32,
    "layer_types": ["full_attention", "sliding_attention"],
    "sliding_window": 24,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
# As in Laguna XS.2, whose windowed layers turn whole heads.
LAGUNA_YARN = {
    "rope_parameters": {
        "full_attention": {
            "rope_type": "yarn",
            "rope_theta": 5e5,
            "factor": 32.0,
            "original_max_position_embeddings": 8,
            "beta_fast": 64.0,
            "attention_factor": 1.0,
            "partial_rotary_factor": 0.5,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
}
LARGEST = {
    "deepseek_v32": SPARSE_LATENT,
    "glm_moe_dsa": {**SPARSE_LATENT, "indexer_types": ["full", "shared"]},
    "glm5_next": {
        **SPARSE_LATENT,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "swiglu_limit": 2.0,
        "pad_token_id": 0,
    },
    "qwen4_exp": {
        **DELTA_NET,
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 64,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 300,
        "split_ngram_parts": 16,
        "eos_token_id": 7,
    },
    "deepseek_v4": {
        **INDEXER,
        "index_topk": 4,
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 64,
        "sliding_window": 12,
        "compress_ratios": [0, 4, 128],
        "compress_rate_hca": 16,
        "num_hash_layers": 1,
        "intermediate_size": 64,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "swiglu_limit": 2.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "nemotron_h": NEMOTRON,
    "nemotron_h_latent": {**NEMOTRON, "moe_latent_size": 64},
    "minimax_m2": {**LOCAL_EXPERTS, "head_dim": 32, "partial_rotary_factor": 0.5},
    "minimax_m3_vl": {
        **LOCAL_EXPERTS,
        "head_dim": 32,
        "rotary_dim": 16,
        "partial_rotary_factor": 0.5,
        "dense_intermediate_size": 128,
        "shared_intermediate_size": 64,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "mlp_layer_types": ["dense", "sparse"],
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 8,
        "index_topk_blocks": 3,
    },
    "mimo_v2_flash": {**SLIDING_AND_FULL, "head_dim": 48, "v_head_dim": 32, "n_routed_experts": 4},
    "laguna": {
        **SLIDING_AND_FULL,
        "num_attention_heads_per_layer": [4, 6],
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        "moe_routed_scaling_factor": 2.5,
    },
    "lfm2": {**LFM2, "conv_bias": True, "block_multiple_of": 64},
    "lfm2_moe": {**LFM2, **QWEN_EXPERTS, "num_dense_layers": 1},
}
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
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt_oss": {**LOCAL_EXPERTS, "head_dim": 32, "sliding_window": 24},
    **LARGEST,
}
QWEN4 = {
    key: value
    for key, value in LARGEST["qwen4_exp"].items()
    if "ngram" not in key and key != "ple_layer_ids"
}
# Only the newest transformers has these.
NEWEST = {
    # A dense model is judged at its worst token, so rounding must not change an indexer's choice.
    "qwen4": {key: value for key, value in QWEN4.items() if not re.search("expert|moe", key)}
    | {"indexer_budget": 256},
    "qwen4_moe": QWEN4,
}
# quench has no forward pass for these.
DATA_FREE = {
    "ernie4_5_moe": {
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 64,
        "moe_layer_start_index": 0,
    }
}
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
    "qwen4_exp": {"vision_config": QWEN_TOWER},
    "qwen4": {"vision_config": QWEN_TOWER},
    "qwen4_moe": {"vision_config": QWEN_TOWER},
    "glm5_next": {"vision_config": {**QWEN_TOWER, "projection_intermediate_size": 32}},
    "minimax_m3_vl": {"vision_config": TOWER, "projector_hidden_size": 32},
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
    name = family.replace("gemma4_moe", "gemma4").removesuffix("_latent")
    inner = ("gemma", "muse", "qwen3_5", "qwen3_vl", "qwen4", "glm5_next", "minimax_m3")
    return f"{name}_text" if name.startswith(inner) else name


def rope(kind, **parameters):
    """The config change for a RoPE scaling: build(folder, "llama", **rope("linear", factor=2.))."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


def randomize(model):
    """Leaves no gain at one and no bias at zero, so that omitting any of them shows."""
    torch = needs.module("torch")
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():
            continue
        elif name.endswith("A_log"):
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
    """`changes` are config keys. `fused` saves experts in 3-D, as transformers holds them.

    `wrapper` is one of WRAPPERS, or a model_type with the rest of its config.
    """
    torch, transformers = needs.module("torch"), needs.module("transformers")
    torch.manual_seed(seed)
    settings = copy.deepcopy({**COMMON, **(FAMILIES | NEWEST)[family], **changes})
    config = transformers.AutoConfig.for_model(model_type(family), **settings)
    kind, fused = transformers.AutoModelForCausalLM, fused or family in STACKED
    if wrapper := wrapper or PUBLISHED_IN.get(family):
        wrapper, outer = (wrapper, WRAPPERS[wrapper]) if isinstance(wrapper, str) else wrapper
        outer = {**copy.deepcopy(outer), "tie_word_embeddings": settings["tie_word_embeddings"]}
        config = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), **outer)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=getattr(torch, dtype))
    randomize(model)
    model.save_pretrained(
        folder, max_shard_size="200KB" if sharded else "1GB", save_original_format=not fused
    )
    tokens.write_tokenizer(Path(folder))
    return Path(folder)


def publish_deepseek_v4(saved, folder):
    """transformers saves a mixture of its own names and keys and the publisher's."""
    files = needs.module("safetensors.torch")
    shutil.copytree(saved, folder)
    changes = (("model.", ""), ("embed_tokens", "embed"), ("hc_head.hc_", "hc_head_"))
    tensors = {}
    for name, tensor in files.load_file(saved / "model.safetensors").items():
        for old, new in (*changes, ("attn.norm.", "attn.kv_norm.")):
            name = name.replace(old, new)
        tensors[name] = tensor
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    own = {**COMMON, **LARGEST["deepseek_v4"]}
    own["compress_ratios"] = [
        min(ratio, own["compress_rate_hca"]) for ratio in own["compress_ratios"]
    ]
    own.update(model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"], dtype="bfloat16")
    (folder / "config.json").write_text(json.dumps(own))
