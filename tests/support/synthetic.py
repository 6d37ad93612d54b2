"""Random llama, mixtral, qwen3_moe and glm4_moe checkpoints, streamed to disk without torch."""

import json
import zlib
from pathlib import Path

import numpy as np

from support import checkpoint, tokens

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": tokens.VOCABULARY,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
ROUTING = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "norm_topk_prob": True}
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mixtral": {
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], **ROUTING, "num_experts": 8},
    "glm4_moe": {
        "architectures": ["Glm4MoeForCausalLM"],
        **ROUTING,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_nextn_predict_layers": 0,
    },
}
MIXTRAL_8X7B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 8,
    "vocab_size": 32000,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
SMALLEST = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def attention_shapes(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        yield f"self_attn.{name}_proj.weight", (rows, hidden)
        if config["attention_bias"]:
            yield f"self_attn.{name}_proj.bias", (rows,)
    yield "self_attn.o_proj.weight", (hidden, queries)
    if config.get("use_qk_norm", config["model_type"] == "qwen3_moe"):
        yield "self_attn.q_norm.weight", (head,)
        yield "self_attn.k_norm.weight", (head,)


def mlp_shapes(prefix, hidden, width):
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)
    yield f"{prefix}.down_proj.weight", (hidden, width)


def mixtral_shapes(experts, hidden, width):
    yield "block_sparse_moe.gate.weight", (experts, hidden)
    for expert in range(experts):
        for part, shape in (
            ("w1", (width, hidden)),
            ("w3", (width, hidden)),
            ("w2", (hidden, width)),
        ):
            yield f"block_sparse_moe.experts.{expert}.{part}.weight", shape


def layer_shapes(config, layer):
    hidden = config["hidden_size"]
    experts = config.get("num_experts") or config.get("n_routed_experts")
    yield "input_layernorm.weight", (hidden,)
    yield from attention_shapes(config)
    yield "post_attention_layernorm.weight", (hidden,)
    if config["model_type"] == "mixtral":
        yield from mixtral_shapes(config["num_local_experts"], hidden, config["intermediate_size"])
        return
    if not experts or layer < config.get("first_k_dense_replace", 0):
        yield from mlp_shapes("mlp", hidden, config["intermediate_size"])
        return
    width = config["moe_intermediate_size"]
    yield "mlp.gate.weight", (experts, hidden)
    for expert in range(experts):
        yield from mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    if config["model_type"] == "glm4_moe":
        yield "mlp.gate.e_score_correction_bias", (experts,)
        yield from mlp_shapes("mlp.shared_experts", hidden, width * config["n_shared_experts"])


def model_shapes(config):
    """Prediction (MTP) layers, if the config has any, follow the decoder's."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        prefix = f"model.layers.{layer}."
        for name, shape in layer_shapes(config, layer):
            yield prefix + name, shape
        if layer >= layers:
            yield prefix + "eh_proj.weight", (hidden, 2 * hidden)
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                yield f"{prefix}{norm}.weight", (hidden,)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def random_values(name, shape, seed):
    """Each tensor has its own generator, so it does not change with the rest of the model."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values = generator.standard_normal(shape, np.float32)
    if name.endswith("norm.weight"):
        # Uneven gains give the Hessians structure for a solver to use.
        return np.exp(0.5 * values - 0.25)
    if len(shape) == 1:
        return 0.02 * values
    if "embed_tokens" not in name:
        values *= shape[-1] ** -0.5
    return values


def write(folder, family="llama", *, dtype="BF16", shards=1, seed=0, extra=None, **changes):
    """`changes` are config.json keys. `extra` adds tensors, as {name: shape}.

    With no seed all weights are zeros, in a sparse file.
    """
    folder = Path(folder)
    folder.mkdir(parents=True)
    config = {"model_type": family, **COMMON, **FAMILIES[family], **changes}
    config["torch_dtype"] = TORCH_NAMES[dtype]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tokens.write_tokenizer(folder)
    entries = {
        name: ("F32" if name.endswith("correction_bias") else dtype, shape)
        for name, shape in (*model_shapes(config), *(extra or {}).items())
    }

    def produce(name):
        stored_type, shape = entries[name]
        return checkpoint.encode(random_values(name, shape, seed), stored_type)

    checkpoint.write(folder, entries, None if seed is None else produce, shards)
    return folder
