"""The models that the loaders are tried on: every family of support.tiny, and a few variants."""

import json
import re
from unittest.mock import patch

from support import needs, newest, published, released, synthetic, tiny, tokens

# Widths that suit every kernel, so that shapes hide no other fault.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}

LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}

INDEXED = {**LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "index_head_dim": 128}
LFM2 = {"tie_word_embeddings": True}
COMPRESSED = {
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "topk_method": "noaux_tc",
}
QWEN4 = {"full_attention_interval": 2, "hc_lowrank": 128, "indexer_budget": 2048}
QWEN4_MOE = {**QWEN4, "shared_expert_intermediate_size": 128}
NEMOTRON = {"mamba_num_heads": 64, "mamba_head_dim": 4, "n_groups": 8}

# What a family's published configs have, and the servers count on.
PUBLISHED = {
    "deepseek_v3": {
        **LATENT,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    "glm4_moe_lite": {**LATENT, "topk_method": "noaux_tc"},
    "mistral4": {**LATENT, "qk_nope_head_dim": 64},
    "deepseek_v32": {**INDEXED, "moe_layer_freq": 1},
    "glm_moe_dsa": {**INDEXED, "moe_layer_freq": 1},
    "glm5_next": {
        **INDEXED,
        "qk_rope_head_dim": 0,
        "linear_head_dim": 128,
        "mhc": True,
        "indexer_rope_interleave": True,
        "index_kpool_compress": True,
        "mla_use_nope": True,
    },
    "deepseek_v4": {
        **COMPRESSED,
        "intermediate_size": 128,
        "compress_rate_hca": 128,
        "expert_dtype": "fp4",
    },
    "qwen4_exp": QWEN4_MOE,
    "qwen4_moe": QWEN4_MOE,
    "qwen4": QWEN4,
    "nemotron_h": NEMOTRON,
    "nemotron_h_latent": {**NEMOTRON, "moe_latent_size": 256},
    "laguna": {"head_dim": 64, "shared_expert_intermediate_size": 128},
    "minimax_m2": {
        "rotary_dim": 16,
        "use_routing_bias": True,
        "use_qk_norm": True,
        "scoring_func": "sigmoid",
    },
    "minimax_m3_vl": {
        "head_dim": 128,
        "rotary_dim": 64,
        "shared_intermediate_size": 256,
        "n_shared_experts": 1,
        "index_head_dim": 128,
        "index_block_size": 128,
        "index_topk_blocks": 16,
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "scoring_func": "sigmoid",
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 128,
            "sparse_topk_blocks": 16,
            "sparse_block_size": 128,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_attention_freq": [0, 1],
            "sparse_disable_index_value": [0, 1],
        },
    },
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 23,
        "head_dim": 64,
        "swa_head_dim": 64,
        "swa_v_head_dim": 32,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "add_swa_attention_sink_bias": True,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "lfm2": {**LFM2, "block_dim": 256, "conv_dim": 256, "block_multiple_of": 128},
    "lfm2_moe": LFM2,
    # The orientation of its experts is told by their shape.
    "qwen3_vl_moe": {"moe_intermediate_size": 384, "norm_topk_prob": True},
    "gemma3": {"tie_word_embeddings": True},
    "olmoe": {"num_key_value_heads": 4},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
    "qwen3_next": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
}
# The families of support.released, whose towers are a single matrix.
RELEASED = {
    "deepseek_v41": {**COMPRESSED, "sliding_window": 128, "engram_head_dim": 256},
    "kimi_k3": {
        **LATENT,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "routed_expert_hidden_size": 256,
        "linear_attn_config": {
            **released.K3["linear_attn_config"],
            "full_attn_layers": [2],
            "kda_layers": [1],
            "head_dim": 128,
        },
    },
}
KIMI = {"vision_config": tiny.TOWER, "projection_hidden_size": 32}
# name: (family, changes)
VARIANTS = {
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-narrow": ("llama", {"hidden_size": 192, "intermediate_size": 320, "head_dim": 48}),
    "qwen3_moe-narrow": ("qwen3_moe", {"moe_intermediate_size": 96}),
    "qwen3_moe-thin": ("qwen3_moe", {"hidden_size": 192}),
    "qwen3_moe-stacked": ("qwen3_moe", {"fused": True}),
    "mixtral-stacked": ("mixtral", {"fused": True}),
    "granitemoe-stacked": ("granitemoe", {"fused": True}),
    "qwen4_exp-stacked": ("qwen4_exp", {}),
    "gemma3-untied": ("gemma3", {"tie_word_embeddings": False}),
    "qwen3_5_text": ("qwen3_5", {}),
    "qwen3_5_moe_text": ("qwen3_5_moe", {}),
    "llava": ("llama", {"wrapper": "llava"}),
    "smolvlm": ("llama", {"wrapper": "smolvlm"}),
    "mistral3": ("mistral", {"wrapper": "mistral3"}),
    "kimi_k25": ("deepseek_v3", {"wrapper": ("kimi_k25", KIMI)}),
    "deepseek_v3-256": ("deepseek_v3", {"n_routed_experts": 256, "hidden_size": 128}),
}
OLD_TOWER = {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
RENAMED = {
    "gemma3-vision": OLD_TOWER,
    "llava": OLD_TOWER,
    "minimax_m3_vl": {r"layers\.0\.block_sparse_moe": "layers.0.mlp"},
    "kimi_k25": {
        r"^language_model\.model\.blocks": "language_model.model.layers",
        r"^model\.": "",
        "encoder.patch_embed": "patch_embed",
    },
}
NAMES = [*tiny.FAMILIES, *tiny.NEWEST, *RELEASED, *VARIANTS, "gemma3-vision", "glm4_moe-mtp"]
LARGEST = [*tiny.LARGEST, *tiny.NEWEST, *RELEASED]
NOT_IN_VLLM = ("qwen4", "laguna")
SENSITIVE = [
    name for name in LARGEST if not re.fullmatch("nemotron_h|minimax_m2|mimo.*|lfm2.*", name)
]
# SGLang reads MiMo's config with the publisher's class, which leaves its keys as they are.
MIMO_CLASS = """from transformers import PretrainedConfig

class MiMoV2FlashConfig(PretrainedConfig):
    pass
"""


def settings(family):
    known = {**tiny.COMMON, **(tiny.FAMILIES | tiny.NEWEST)[family]}
    return {key: WIDE[key] for key in WIDE if key in known} | PUBLISHED.get(family, {})


def build_with_vision(folder):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = {**tiny.COMMON, **tiny.FAMILIES["gemma3"], **settings("gemma3")}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"vision_use_head": False}, mm_tokens_per_image=4
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tiny.randomize(model)
    model.save_pretrained(folder)
    tokens.write_tokenizer(folder)
    return folder


def stack_experts(tensors):
    """In 3-D, as transformers holds them. The other tensors keep their published names."""
    torch, ending = needs.module("torch"), ".0.down_proj.weight"
    for block in [name.removesuffix(ending) for name in tensors if name.endswith(ending)]:
        experts = range(sum(name.startswith(block) for name in tensors) // 3)
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{i}.{part}_proj.weight") for i in experts])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.gate_up_proj": torch.cat([gate, up], 1), f"{block}.down_proj": down}


def publish_tensors(name, tensors):
    """transformers saves some families otherwise than their publishers did."""
    if name == "qwen4_exp-stacked":
        stack_experts(tensors)
    for pattern, new in RENAMED.get(name, {}).items():
        tensors = {re.sub(pattern, new, key): each for key, each in tensors.items()}
    return {key: each.clone() for key, each in tensors.items()}


def publish_config(name, config):
    if name in ("qwen3_5", "qwen3_5_moe") or name.startswith("qwen4"):
        config["vision_config"]["deepstack_visual_indexes"] = []
    if name.startswith("gemma4"):
        own, text = tiny.FAMILIES[name], config["text_config"]
        del text["per_layer_config"]
        text |= {key: own[key] for key in own if "global" in key}
    if name == "gemma4_unified":
        config["vision_config"]["model_patch_size"] = 48
        config["audio_config"]["output_proj_dims"] = config["audio_config"]["audio_embed_dim"]
        config["text_config"]["hidden_size_per_layer_input"] = 0
    if name == "minimax_m3_vl":
        merging = {"spatial_merge_size": 2, "temporal_patch_size": 2}
        config["vision_config"] |= {
            "img_token_compression_config": merging,
            "position_embedding_type": "rope",
            "rope_mode": "3d",
            "vision_segment_max_frames": 4,
        }
    if name == "mimo_v2_flash":
        del config["rope_parameters"], config["layer_types"]
        config |= {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.25}
        config["auto_map"] = {"AutoConfig": "configuration_mimo.MiMoV2FlashConfig"}
    if name == "llava":
        config["vision_feature_layer"] = -1  # the servers build no layer after that one
    if name == "kimi_k25":
        config["text_config"]["architectures"] = ["DeepseekV3ForCausalLM"]
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["vision_config"] |= {f"vt_{key}": value for key, value in tiny.TOWER.items()}
        config["vision_config"] |= {"mm_hidden_size": 32, "text_hidden_size": WIDE["hidden_size"]}


def build(folder, name):
    if name == "glm4_moe-mtp":  # transformers has no such layer
        return synthetic.write(folder, "glm4_moe", num_nextn_predict_layers=1, **WIDE)
    if name in RELEASED:
        sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
        return released.write(folder, name, **sizes, **RELEASED[name])
    family, changes = VARIANTS.get(name, (name, {}))
    if name == "gemma3-vision":
        build_with_vision(folder)
    elif name in tiny.NEWEST:
        newest.build(folder, name, **settings(name))
    elif name in tiny.RECENT and name not in tiny.LARGEST:
        sizes = ["vocab_size", *["vocab_size_per_layer_input"] * (name == "gemma4")]
        published.build(folder, name, **settings(name), **dict.fromkeys(sizes, 384))
    else:
        with patch.dict(tiny.PUBLISHED_IN, {family: None} if name.endswith("_text") else {}):
            tiny.build(folder, family, **settings(family) | changes)
    if name == "deepseek_v4":
        saved = folder.rename(folder.with_suffix(".saved"))
        tiny.publish_deepseek_v4(saved, folder)
        config = json.loads((saved / "config.json").read_text())
        del config["layer_types"], config["mlp_layer_types"], config["rope_parameters"]
        config |= json.loads((folder / "config.json").read_text()) | settings(name)
        (folder / "config.json").write_text(json.dumps(config | {"compress_ratios": [0, 4, 128]}))
    files, path = needs.module("safetensors.torch"), folder / "model.safetensors"
    files.save_file(publish_tensors(name, files.load_file(path)), path, {"format": "pt"})
    # transformers saves only the keys that it knows.
    config = json.loads((folder / "config.json").read_text())
    for key, value in PUBLISHED.get(family, {}).items():
        config.get("text_config", config)[key] = changes.get(key, value)
    publish_config(name, config)
    if name == "mimo_v2_flash":
        (folder / "configuration_mimo.py").write_text(MIMO_CLASS)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
