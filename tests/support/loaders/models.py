"""The models that the loaders are tried on: every family of support.tiny, and a few variants."""

import json

from support import needs, synthetic, tiny, tokens

# Widths that suit every kernel, so that shapes hide no other fault.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}

LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}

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
    "gemma3": {"tie_word_embeddings": True},
    "olmoe": {"num_key_value_heads": 4},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
    "qwen3_next": {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
}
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
    "deepseek_v3-256": ("deepseek_v3", {"n_routed_experts": 256, "hidden_size": 128}),
}
NAMES = [*tiny.FAMILIES, *VARIANTS, "gemma3-vision", "glm4_moe-mtp"]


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
    # transformers no longer saves the tower under its published names.
    safetensors, path = needs.module("safetensors.torch"), folder / "model.safetensors"
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in safetensors.load_file(path).items()
    }
    safetensors.save_file(tensors, path, {"format": "pt"})
    return folder


def build(folder, name):
    if name == "gemma3-vision":
        return build_with_vision(folder)
    if name == "glm4_moe-mtp":  # transformers has no such layer
        return synthetic.write(folder, "glm4_moe", num_nextn_predict_layers=1, **WIDE)
    family, changes = VARIANTS.get(name, (name, {}))
    published = {key: changes.get(key, value) for key, value in PUBLISHED.get(family, {}).items()}
    tiny.build(folder, family, **settings(family) | changes)
    # transformers saves only the keys that it knows.
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(published)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
