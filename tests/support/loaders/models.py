"""The models that the loaders are tried on: every family of support.tiny, and a few variants."""

import json
import re
from unittest.mock import patch

from support import needs, published, synthetic, tiny, tokens

# Widths that suit every kernel, so that shapes hide no other fault.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}

LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}

INDEXED = {**LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "index_head_dim": 128}
LFM2 = {"tie_word_embeddings": True}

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
        "mhc": True,
        "indexer_rope_interleave": True,
        "index_kpool_compress": True,
        "mla_use_nope": True,
    },
    "deepseek_v4": {
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "intermediate_size": 128,
        "compress_rate_hca": 128,
        "topk_method": "noaux_tc",
    },
    "minimax_m2": {"rotary_dim": 16, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 23,
        "swa_head_dim": 48,
        "swa_v_head_dim": 32,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "add_swa_attention_sink_bias": True,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "lfm2": {**LFM2, "block_dim": 256, "conv_dim": 256},
    "lfm2_moe": LFM2,
    # The orientation of its experts is told by their shape.
    "qwen3_vl_moe": {"moe_intermediate_size": 384, "norm_topk_prob": True},
    "gemma3": {"tie_word_embeddings": True},
    "olmoe": {"num_key_value_heads": 4},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
    "qwen3_next": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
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
    "kimi_k25": {
        r"^language_model\.model\.blocks": "language_model.model.layers",
        r"^model\.": "",
        "encoder.patch_embed": "patch_embed",
    },
}
# Of these only the default output is tried, in vLLM, and the plan says that they are untried.
# vLLM leaves Laguna's router bias unloaded even from the source, and MiniMax M3 needs real widths.
DEFAULT_ONLY = [name for name in tiny.LARGEST if name not in ("laguna", "minimax_m3_vl")]
NAMES = [
    *(name for name in tiny.FAMILIES if name not in tiny.LARGEST),
    *VARIANTS,
    "gemma3-vision",
    "glm4_moe-mtp",
]


def settings(family):
    known = {**tiny.COMMON, **tiny.FAMILIES[family]}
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


def publish_tensors(name, tensors):
    """transformers saves some families otherwise than their publishers did."""
    for pattern, new in RENAMED.get(name, {}).items():
        tensors = {re.sub(pattern, new, key): each for key, each in tensors.items()}
    return {key: each.clone() for key, each in tensors.items()}


def publish_config(name, config):
    if name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp"):
        config["vision_config"]["deepstack_visual_indexes"] = []
    if name.startswith("gemma4"):
        own, text = tiny.FAMILIES[name], config["text_config"]
        del text["per_layer_config"]
        text |= {key: own[key] for key in own if "global" in key}
    if name == "gemma4_unified":
        config["vision_config"]["model_patch_size"] = 48
        config["audio_config"]["output_proj_dims"] = config["audio_config"]["audio_embed_dim"]
        config["text_config"]["hidden_size_per_layer_input"] = 0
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
    family, changes = VARIANTS.get(name, (name, {}))
    if name == "gemma3-vision":
        build_with_vision(folder)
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
    (folder / "config.json").write_text(json.dumps(config))
    return folder
