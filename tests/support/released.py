"""Random DeepSeek V4, V4.1 and Kimi K3 checkpoints in their released formats, made without torch.

transformers has neither of the last two. That llama.cpp's converter takes them shows that they are
faithful.
"""

import json
import math
import statistics
import zlib
from pathlib import Path

import numpy as np

from support import checkpoint, tokens

VOCABULARY = 288
COMMON = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "moe_intermediate_size": 64,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "bos_token_id": VOCABULARY - 2,
    "eos_token_id": VOCABULARY - 1,
}
V41 = {
    **COMMON,
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 6,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "hidden_act": "silu",
    "swiglu_limit": 2.0,
    "rms_norm_eps": 1e-20,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "sliding_window": 12,
    # Layers that make entries, that only choose among them, and that do neither.
    "compress_ratios": [0, 2, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 3, 4],
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 12,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 64,
    "candidate_block_size": 8,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": [1, 3],
    "engram_max_ngram_size": 3,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_vocab_size": 100,
    "engram_num_embeddings": [101 + 103 + 107 + 109, 113 + 127 + 131 + 137],
    "engram_pad_token_id": ord("B"),
    "engram_compressed_vocab_size": 243,
}
V41_TOWER = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "patch_size": 4,
    "downsample_ratio": 3,
    "max_image_tokens": 1024,
    "min_pixels": 576,
}
K3 = {
    **COMMON,
    "model_type": "kimi_linear",
    "num_hidden_layers": 5,
    "num_key_value_heads": 4,
    "intermediate_size": 192,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "rms_norm_eps": 1e-5,
    "attn_res_block_size": 2,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "full_attn_layers": [3, 4],
        "kda_layers": [1, 2, 5],
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "first_k_dense_replace": 1,
    "num_experts": 4,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.0,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp\\..*", "re:.*lm_head.*"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
            }
        },
    },
}
FAMILIES = ("deepseek_v41", "kimi_k3")
# Among these, and with single bytes, some read alike once case, accents and spaces are folded.
WORDS = ["th", "Th", " th", "\xe9", "\xc9", "e\u0301", "\u0301", "\uff21", "\ufb01", "fi", "\u0130"]
WORDS += ["  ", " \n", "\xa0", "\u3000", "\u2028", "a \t b", "a b", "\u03a3", "\u03c3", "\u03c2"]
WORDS += ["\ufffd", "\uac00", "\u1100\u1161", "\xb2"]
FP8_SPREAD, FP4_SPREAD = 64, 3  # of the codes' values


def write_tokenizer(folder):
    """Every row of the embedding has a token."""
    tokens.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    characters = list(vocab)
    for word in WORDS:
        vocab["".join(characters[byte] for byte in word.encode())] = len(vocab)
    tokenizer["model"]["merges"] = [["t", "h"]]
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    tokenizer["added_tokens"] = [
        {"id": id, "content": f"<\uff5cmarker\u2581{id}\uff5c>", "special": True, **flags}
        for id in range(len(vocab), VOCABULARY)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def normal_fp8_codes():
    """The E4M3 codes of 256 equally likely values."""
    codes = np.arange(127)
    levels = np.where(codes < 8, codes / 512, (8 + codes % 8) * 2.0 ** (codes // 8 - 10))
    normal = statistics.NormalDist(0, FP8_SPREAD)
    values = np.array([normal.inv_cdf((i + 0.5) / 256) for i in range(256)])
    return (np.abs(np.abs(values)[:, None] - levels).argmin(1) + 128 * (values < 0)).astype("u1")


class Tensors:
    """A list of tensors, each with a function that draws it from a generator."""

    def __init__(self):
        self.entries, self.makers = {}, {}

    def add(self, name, dtype, shape, make):
        self.entries[name], self.makers[name] = (dtype, shape), make

    def floats(self, name, *shape, mean=0.0, spread=0.2, dtype="BF16"):
        def make(random):
            values = mean + spread * random.standard_normal(shape, np.float32)
            return checkpoint.encode(values, dtype)

        self.add(name, dtype, shape, make)

    def gain(self, name, width):
        self.floats(f"{name}.weight", width, mean=1, spread=0.3)

    def matrix(self, name, rows, columns, size=1):
        self.floats(f"{name}.weight", rows, columns, spread=size * columns**-0.5)

    def exponents(self, name, dtype, shape, scale):
        low = 127 + math.floor(math.log2(scale))
        self.add(name, dtype, shape, lambda random: random.integers(low, low + 2, shape, "u1"))

    def fp8(self, name, rows, columns, block, spread=None):
        def make(random):
            return normal_fp8_codes()[random.integers(0, 256, (rows, columns), "u1")]

        self.add(f"{name}.weight", "F8_E4M3", (rows, columns), make)
        shape = (-(-rows // block[0]), -(-columns // block[1]))
        self.exponents(f"{name}.scale", "F8_E8M0", shape, (spread or columns**-0.5) / FP8_SPREAD)

    def fp4(self, codes, scales, rows, columns, types):
        shape = (rows, columns // 2)
        self.add(codes, types[0], shape, lambda random: random.integers(0, 256, shape, "u1"))
        self.exponents(scales, types[1], (rows, columns // 32), columns**-0.5 / FP4_SPREAD)

    def write(self, folder, seed, shards):
        def produce(name):
            return self.makers[name](np.random.default_rng([seed, zlib.crc32(name.encode())]))

        checkpoint.write(folder, self.entries, produce, shards)


def expert_shapes(hidden, width):
    return {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}


# ---- DeepSeek ----


def add_hyper_connection(out, prefix, config, count, scales):
    width = config["hc_mult"] * config["hidden_size"]
    out.floats(f"{prefix}_fn", count, width, spread=width**-0.5, dtype="F32")
    out.floats(f"{prefix}_base", count, dtype="F32")
    out.floats(f"{prefix}_scale", scales, mean=1, dtype="F32")


def add_compressor(out, prefix, hidden, size, ratio, places):
    width = 2 * size if ratio == 4 else size
    for name in ("wkv", "wgate") if ratio > 1 else ("wkv",):
        out.matrix(f"{prefix}.compressor.{name}", width, hidden)
    if places:
        out.floats(f"{prefix}.compressor.ape", ratio, width, dtype="F32")
    out.gain(f"{prefix}.compressor.norm", size)


def add_compressed_attention(out, config, layer, block):
    at, hidden, size = f"layers.{layer}.attn", config["hidden_size"], config["head_dim"]
    rank, heads, groups = config["q_lora_rank"], config["num_attention_heads"], config["o_groups"]
    out.floats(f"{at}.attn_sink", heads, dtype="F32")
    out.fp8(f"{at}.wq_a", rank, hidden, block)
    out.gain(f"{at}.q_norm", rank)
    out.fp8(f"{at}.wq_b", heads * size, rank, block)
    out.fp8(f"{at}.wkv", size, hidden, block)
    out.gain(f"{at}.kv_norm", size)
    out.fp8(f"{at}.wo_a", groups * config["o_lora_rank"], heads * size // groups, block)
    out.fp8(f"{at}.wo_b", hidden, groups * config["o_lora_rank"], block)

    ratio, shared = config["compress_ratios"][layer], "kv_source_layer_ids" in config
    index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
    if layer in config["kv_source_layer_ids"] if shared else ratio:
        add_compressor(out, at, hidden, size, ratio, not shared)
    if layer in config.get("kv_source_layer_ids", ()):
        out.matrix(f"{at}.indexer.wk", index_size, size)
        out.gain(f"{at}.indexer.k_norm", index_size)
    if ratio == 4:
        add_compressor(out, f"{at}.indexer", hidden, index_size, ratio, True)
    if ratio == 4 or layer in config.get("index_source_layer_ids", ()):
        out.fp8(f"{at}.indexer.wq_b", index_heads * index_size, rank, block)
        out.matrix(f"{at}.indexer.weights_proj", index_heads, hidden)


def add_engram(out, config, layer, block):
    at, hidden, streams = f"layers.{layer}.engram", config["hidden_size"], config["hc_mult"]
    rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(layer)]
    size = config["engram_head_dim"]
    heads = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    out.fp8(f"{at}.embed", rows, size, (1, 32), spread=1)
    out.fp8(f"{at}.wkv", (streams + 1) * hidden, heads * size, block)
    for name in ("q_weight", "k_weight"):
        out.floats(f"{at}.{name}", streams, hidden, mean=1, spread=0.5)


def add_deepseek(out, config, block):
    hidden, streams, experts = config["hidden_size"], config["hc_mult"], config["n_routed_experts"]
    out.floats("embed.weight", config["vocab_size"], hidden, spread=1)
    for layer in range(config["num_hidden_layers"]):
        at = f"layers.{layer}"
        if layer in config.get("engram_layer_ids", ()):
            add_engram(out, config, layer, block)
        for name in ("attn", "ffn"):
            add_hyper_connection(out, f"{at}.hc_{name}", config, (2 + streams) * streams, 3)
            out.gain(f"{at}.{name}_norm", hidden)
        add_compressed_attention(out, config, layer, block)
        out.matrix(f"{at}.ffn.gate", experts, hidden)
        for name in ("bias", "bias_vl"):
            out.floats(f"{at}.ffn.gate.{name}", experts, spread=0.05, dtype="F32")
        for part, shape in expert_shapes(hidden, config["moe_intermediate_size"]).items():
            out.fp8(f"{at}.ffn.shared_experts.{part}", *shape, block)
            for name in (f"{at}.ffn.experts.{expert}.{part}" for expert in range(experts)):
                out.fp4(f"{name}.weight", f"{name}.scale", *shape, ("I8", "F8_E8M0"))
    if config["model_type"] == "deepseek_v4":
        add_hyper_connection(out, "hc_head", config, streams, 1)
    out.gain("norm", hidden)
    out.matrix("head", config["vocab_size"], hidden)


def deepseek_v4(out, config):
    """`config` is all of config.json, and has no hash layers."""
    add_deepseek(out, config, config["quantization_config"]["weight_block_size"])
    return config


def add_tower(out, tower, hidden):
    width, inner = tower["hidden_size"], tower["intermediate_size"]
    biased = {"vision.patch_embed.proj": (width, 3 * tower["patch_size"] ** 2)}
    biased["aligner.w1"] = (hidden, width * tower["downsample_ratio"] ** 2)
    biased["aligner.w2"] = (hidden, hidden)
    for at in (f"vision.blocks.{block}" for block in range(tower["num_hidden_layers"])):
        biased |= {f"{at}.attn.wqkv": (3 * width, width), f"{at}.attn.wo": (width, width)}
        out.matrix(f"{at}.mlp.w1", 2 * inner, width)
        out.matrix(f"{at}.mlp.w2", width, inner)
        for name in ("norm1", "norm2"):
            out.gain(f"{at}.{name}", width)
    for name, shape in biased.items():
        out.matrix(name, *shape)
        out.floats(f"{name}.bias", shape[0])
    out.gain("vision.norm", width)
    for name in ("start", "end", "newline"):
        out.floats(f"image_{name}", hidden)


def deepseek_v41(out, changes):
    """One tensor stands for the draft model, and without a `vision_config` one for the tower."""
    config = V41 | changes
    add_deepseek(out, config, (32, 32))
    if tower := config.pop("vision_config", None):
        add_tower(out, tower, config["hidden_size"])
    else:
        out.matrix("aligner.w1", 32, 32)
    out.fp8("mtp.0.main_proj", config["hidden_size"], 3 * config["hidden_size"], (32, 32))
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    return {
        "model_type": "deepseek_v41",
        "architectures": ["DeepseekV41ForCausalLM"],
        "quantization_config": {**quantization, "weight_block_size": [32, 32]},
        "text_config": config,
        **({"vision_config": tower} if tower else {}),
    }


# ---- Kimi ----


def add_kda(out, at, config):
    hidden, own = config["hidden_size"], config["linear_attn_config"]
    heads, size = own["num_heads"], own["head_dim"]
    for name in "qkv":
        out.matrix(f"{at}.{name}_proj", heads * size, hidden)
        taps = own["short_conv_kernel_size"]
        out.floats(f"{at}.{name}_conv1d.weight", heads * size, 1, taps, spread=0.5, dtype="F32")
    out.matrix(f"{at}.b_proj", heads, hidden)
    out.matrix(f"{at}.f_a_proj", size, hidden)
    out.matrix(f"{at}.f_b_proj", heads * size, size)
    out.floats(f"{at}.A_log", size, dtype="F32")  # padded, as in the release
    out.floats(f"{at}.dt_bias", heads * size, mean=-3, spread=1, dtype="F32")
    out.gain(f"{at}.o_norm", size)
    return heads * size


def add_latent_attention(out, at, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    own, shared = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    out.matrix(f"{at}.q_a_proj", q_rank, hidden)
    out.gain(f"{at}.q_a_layernorm", q_rank)
    out.matrix(f"{at}.q_b_proj", heads * (own + shared), q_rank)
    out.matrix(f"{at}.kv_a_proj_with_mqa", kv_rank + shared, hidden)
    out.gain(f"{at}.kv_a_layernorm", kv_rank)
    out.matrix(f"{at}.kv_b_proj", heads * (own + config["v_head_dim"]), kv_rank)
    return heads * config["v_head_dim"]


def add_mlp(out, at, hidden, width):
    """Gate and up are large enough for the activation's limits to show."""
    out.matrix(f"{at}.gate_proj", width, hidden, size=3)
    out.matrix(f"{at}.up_proj", width, hidden, size=16)
    out.matrix(f"{at}.down_proj", hidden, width, size=1 / 32)


def add_latent_experts(out, at, config):
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    out.matrix(f"{at}.gate", experts, hidden)
    out.floats(f"{at}.gate.e_score_correction_bias", experts, spread=0.05, dtype="F32")
    out.matrix(f"{at}.routed_expert_down_proj", latent, hidden)
    out.gain(f"{at}.routed_expert_norm", latent)
    out.matrix(f"{at}.routed_expert_up_proj", hidden, latent, size=0.5)
    add_mlp(out, f"{at}.shared_experts", hidden, config["num_shared_experts"] * width)
    for part, shape in expert_shapes(latent, width).items():
        for name in (f"{at}.experts.{expert}.{part}" for expert in range(experts)):
            out.fp4(f"{name}.weight_packed", f"{name}.weight_scale", *shape, ("U8", "U8"))


def add_depth_query(out, name, hidden):
    out.gain(f"{name}_res_norm", hidden)
    out.matrix(f"{name}_res_proj", 1, hidden)


def kimi_k3(out, changes):
    config = K3 | changes
    root, hidden = "language_model.model", config["hidden_size"]
    out.floats(f"{root}.embed_tokens.weight", config["vocab_size"], hidden, spread=1)
    for layer in range(config["num_hidden_layers"]):
        at = f"{root}.layers.{layer}"
        for name in ("self_attention", "mlp"):
            add_depth_query(out, f"{at}.{name}", hidden)
        for name in ("input_layernorm", "post_attention_layernorm"):
            out.gain(f"{at}.{name}", hidden)
        full = layer + 1 in config["linear_attn_config"]["full_attn_layers"]
        width = (add_latent_attention if full else add_kda)(out, f"{at}.self_attn", config)
        out.matrix(f"{at}.self_attn.g_proj", width, hidden)
        out.matrix(f"{at}.self_attn.o_proj", hidden, width)
        if layer < config["first_k_dense_replace"]:
            add_mlp(out, f"{at}.mlp", hidden, config["intermediate_size"])
        else:
            add_latent_experts(out, f"{at}.block_sparse_moe", config)
    add_depth_query(out, f"{root}.output_attn", hidden)
    out.gain(f"{root}.norm", hidden)
    out.matrix("language_model.lm_head", config["vocab_size"], hidden)
    out.matrix("mm_projector.proj.0", 32, 32)
    return {
        "model_type": "kimi_k3",
        "architectures": ["KimiK3ForConditionalGeneration"],
        "text_config": config,
    }


def write(folder, family, *, seed=0, shards=1, **changes):
    """`changes` are keys of the decoder's config."""
    folder, out = Path(folder), Tensors()
    folder.mkdir(parents=True)
    describe = {"deepseek_v4": deepseek_v4, "deepseek_v41": deepseek_v41, "kimi_k3": kimi_k3}
    config = describe[family](out, changes)
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}, indent=2))
    write_tokenizer(folder)
    out.write(folder, seed, shards)
    return folder
