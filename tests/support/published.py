"""Tiny models as publishers lay them out on disk, which is not always how transformers saves them.

They have prediction (MTP) layers, an image processor's settings, and a tokenizer with the tokens
that llama.cpp's converter looks for. That the converter takes them shows that they are faithful.
"""

import json
import re

from support import needs, released, tiny, tokens

VOCABULARY = 288
MARKERS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>", "<|eot|>", "[IMG_BREAK]"]
GEMMA_MARKERS = ["<pad>", "<bos>", "<eos>", "<unk>", "<|turn>", "<turn|>", "<|tool_call>"]
SPACE = "\u2581"
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN_3_5 = {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {**MROPE, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_3_VL = {"rope_parameters": {**MROPE, "mrope_section": [6, 5, 5]}}
DEEPSTACK = {**tiny.QWEN_TOWER, "depth": 3, "deepstack_visual_indexes": [1, 2]}
# The converter knows the projector's linear_2 only for a tower of three layers or more.
PIXTRAL = {**tiny.WRAPPERS["mistral3"]["vision_config"], "num_hidden_layers": 3}
GEMMA_3_TOWER = {**tiny.SIGLIP, "vision_use_head": False}
GEMMA_4_TOWERS = {
    "vision_config": {
        **tiny.WRAPPERS["gemma4"]["vision_config"],
        "position_embedding_size": 256,
        "use_clipped_linears": True,
        "standardize": True,
    },
    "audio_config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [128, 32],
        "output_proj_dims": 64,
    },
}
GEMMA_4_EMBEDDERS = {
    "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 128},
    "audio_config": {},
}
NEMOTRON = {"layers_block_type": ["mamba", "moe", "attention", "moe"]}
V4 = {
    "head_dim": 128,
    "index_head_dim": 64,
    "compress_rate_hca": 128,
    "compress_ratios": [0, 4, 128],
}
TRAINED = {"original_max_position_embeddings": 64}
CONFIGS = {
    "qwen3_5": QWEN_3_5,
    "qwen3_5_moe": QWEN_3_5,
    "qwen3_vl": QWEN_3_VL,
    "qwen3_vl_moe": {
        **QWEN_3_VL,
        "num_hidden_layers": 3,
        "wrapper": ("qwen3_vl_moe", {"vision_config": DEEPSTACK}),
    },
    "gemma3": {"wrapper": ("gemma3", {"vision_config": GEMMA_3_TOWER, "mm_tokens_per_image": 4})},
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY, "wrapper": ("gemma4", GEMMA_4_TOWERS)},
    "gemma4_unified": {"wrapper": ("gemma4_unified", GEMMA_4_EMBEDDERS)},
    "llama": {"wrapper": ("idefics3", {"vision_config": tiny.SIGLIP})},
    "ministral3": {"wrapper": ("mistral3", {"vision_config": PIXTRAL})},
    "glm4_moe": {"num_nextn_predict_layers": 1},
    "glm4_moe_lite": {"num_nextn_predict_layers": 1},
    "deepseek_v3": {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"},
    "mistral4": {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "fused": True},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "deepseek_v32": {
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "index_head_dim": 64,
        **tiny.rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED),
    },
    "glm_moe_dsa": {"num_nextn_predict_layers": 1, "index_head_dim": 64},
    "glm5_next": {"num_nextn_predict_layers": 1},
    "qwen4_exp": QWEN_3_5,
    "nemotron_h": NEMOTRON,
    "nemotron_h_latent": NEMOTRON,
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"tie_word_embeddings": True},
    "minimax_m3_vl": {"n_shared_experts": 1},
}
# Keys that publishers' configs have, and that transformers does not save.
KEYS = {
    "glm5_next": {
        "mla_use_nope": True,
        "linear_attn_config": {
            "num_heads": 4,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
    },
    "nemotron_h_latent": {
        "num_nextn_predict_layers": 1,
        "mtp_layers_block_type": ["attention", "moe"],
    },
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid"},
    "minimax_m3_vl": {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "scoring_func": "sigmoid",
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 32,
            "sparse_topk_blocks": 3,
            "sparse_block_size": 8,
            "sparse_local_block": 1,
            "sparse_attention_freq": [0, 1],
        },
    },
}
RENAMES = {
    "gemma3": ("vision_tower.", "vision_tower.vision_model."),
    "minimax_m3_vl": ("layers.0.block_sparse_moe", "layers.0.mlp"),
}
PROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
    "size": {"longest_edge": 64},
    "image_seq_length": 4,
}


def added(contents, first):
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return [
        {"id": first + i, "content": content, "special": True, **flags}
        for i, content in enumerate(contents)
    ]


def write_byte_level_tokenizer(folder):
    tokens.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["th"] = 256
    tokenizer["model"]["merges"] = [["t", "h"]]
    tokenizer["added_tokens"] = added(MARKERS, 257)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_gemma_tokenizer(folder):
    """Every row of the embedding has a token."""
    merges = [["t", "h"], ["th", "e"], [SPACE, "the"], ["\n", "\n"], [SPACE, SPACE]]
    pieces = [*GEMMA_MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, "\n"]
    pieces += [*map("".join, merges), *"etaoinshrdlucmfwypvbgk"]
    vocab = {piece: id for id, piece in enumerate(pieces[:VOCABULARY])}
    start = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    decoders = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    tokenizer = {
        "version": "1.0",
        "added_tokens": added(GEMMA_MARKERS, 0),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, start, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [1], "tokens": ["<bos>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "ByteFallback"}]},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }
    settings = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    settings["extra_special_tokens"] = GEMMA_MARKERS[4:]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def prediction_layer(tensors, config, apart):
    """Like the last layer, but with other values, with an indexer of its own and without mHC."""
    torch = needs.module("torch")
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    root = next(name for name in tensors if "embed_tokens" in name).partition("embed_tokens")[0]
    prefix = "mtp.layers.0." if apart else f"{root}layers.{layers}."
    found = {}
    for name, tensor in sorted(tensors.items()):
        match = re.match(rf"{root}layers\.(\d+)\.(?!hc_)(.*)", name)
        if match and (int(match[1]) == layers - 1 or "indexer" in name):
            found[prefix + match[2]] = tensor.flip(-1)
        if name.startswith(f"{root}hyper_connection_mixer"):
            found[name.replace(root, "mtp.")] = tensor.flip(-1)
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    if not apart:
        norms = ("enorm", "hnorm", "shared_head.norm")
    shapes = {"fc" if apart else "eh_proj": (hidden, 2 * hidden), **dict.fromkeys(norms, hidden)}
    if "hc_count" in config:
        shapes = dict.fromkeys(("fc_embedding", "fc_hidden"), (hidden, hidden))
        shapes |= {norms[0]: hidden, norms[1]: config["hc_count"] * hidden}
    for name, shape in shapes.items():
        values = 0.5 + torch.rand(shape) if name in norms else torch.randn(shape) / hidden**0.5
        found[f"{'mtp.' if apart else prefix}{name}.weight"] = values.bfloat16()
    if "kv_lora_rank" in config and "indexer_types" not in config:
        found[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        found[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    return found


def paired_prediction_layer(tensors):
    """Nemotron's is two layers under "mtp.", here like its last two."""
    torch, found = needs.module("torch"), {}
    for name, tensor in tensors.items():
        if match := re.match(r"backbone\.layers\.([23])\.(.*)", name):
            found[f"mtp.layers.{int(match[1]) - 2}.{match[2]}"] = tensor.flip(-1)
    hidden = len(tensors["backbone.norm_f.weight"])
    for name in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        found[f"mtp.layers.{name}.weight"] = (0.5 + torch.rand(hidden)).bfloat16()
    return found | {"mtp.layers.0.eh_proj.weight": torch.randn(hidden, 2 * hidden).bfloat16() / 16}


def build_deepseek_v4(folder, **changes):
    """Its routed experts are in MXFP4, without which the converter does not take it."""
    torch, safetensors = needs.module("torch"), needs.module("safetensors.torch")
    changes = {**V4, "vocab_size": VOCABULARY, **changes}
    saved = tiny.build(folder.with_name("saved"), "deepseek_v4", **changes)
    tiny.publish_deepseek_v4(saved, folder)
    write_byte_level_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    config |= {"expert_dtype": "fp4", "scoring_func": "sqrtsoftplus", "norm_topk_prob": True}
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: t.clone() for name, t in safetensors.load_file(folder / "model.safetensors").items()
    }
    for name in [name for name in tensors if ".ffn.experts." in name]:
        rows, columns = tensors[name].shape
        tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        scales = torch.randint(121, 123, (rows, columns // 32), dtype=torch.uint8)
        tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def build_kimi(folder, **changes):
    """DeepSeek-V3's decoder in a wrapper, of whose tower one matrix stands for all."""
    build(folder, "deepseek_v3", num_nextn_predict_layers=0, n_group=1, topk_group=1, **changes)
    inner = {**json.loads((folder / "config.json").read_text()), "model_type": "kimi_k2"}
    outer = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    outer |= {"text_config": inner, "vision_config": {}, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(outer))
    safetensors = needs.module("safetensors.torch")
    tensors = safetensors.load_file(folder / "model.safetensors")
    tensors = {f"language_model.{name}": tensor.clone() for name, tensor in tensors.items()}
    tensors["mm_projector.proj.0.weight"] = tensors["language_model.lm_head.weight"].clone()
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def unused_keys(tensors, config):
    """Gemma 4's layers that read an earlier layer's keys and values still store their own."""
    layers, found = config["num_hidden_layers"], {}
    first = layers - config["num_kv_shared_layers"]
    name = "model.language_model.layers.{}.self_attn.{}.weight".format
    for layer in range(first, layers):
        like = config["layer_types"].index(config["layer_types"][layer])
        for leaf in ("k_proj", "v_proj", "k_norm"):
            found[name(layer, leaf)] = tensors[name(like, leaf)].flip(-1)
    return found


def build(folder, family, **changes):
    """`changes` are as for tiny.build."""
    if family in released.FAMILIES:
        return released.write(folder, family, **changes)
    if own := {"kimi_k25": build_kimi, "deepseek_v4": build_deepseek_v4}.get(family):
        return own(folder, **changes)
    tiny.build(folder, family, **{"vocab_size": VOCABULARY, **CONFIGS.get(family, {}), **changes})
    (write_gemma_tokenizer if family.startswith("gemma4") else write_byte_level_tokenizer)(folder)
    config = json.loads((folder / "config.json").read_text())
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if config["model_type"] == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    config.get("text_config", config).update(KEYS.get(family, {}))
    (folder / "config.json").write_text(json.dumps(config))
    config = config.get("text_config", config)

    safetensors = needs.module("safetensors.torch")
    tensors = {
        name: tensor.clone()
        for name, tensor in safetensors.load_file(folder / "model.safetensors").items()
    }
    apart = family.startswith(("qwen3_5", "qwen3_next", "qwen4"))
    if family == "nemotron_h_latent":
        tensors |= paired_prediction_layer(tensors)
    elif apart or config.get("num_nextn_predict_layers"):
        tensors |= prediction_layer(tensors, config, apart)
    if config.get("num_kv_shared_layers"):
        tensors |= unused_keys(tensors, config)
    if family == "qwen3_vl_moe":
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
    if family in RENAMES:
        tensors = {name.replace(*RENAMES[family]): tensor for name, tensor in tensors.items()}
    if family == "mistral4":  # which transformers' own naming leaves without its wrapper's prefixes
        renames = {"model.language_model.": "language_model.model.", "model.": ""}
        tensors = {renamed(name, renames): tensor for name, tensor in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def renamed(name, renames):
    if name.startswith("lm_head"):
        return f"language_model.{name}"
    old = next(old for old in renames if name.startswith(old))
    return renames[old] + name.removeprefix(old)
