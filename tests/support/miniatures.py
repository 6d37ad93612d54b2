"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import copy
import dataclasses

import torch
import transformers

WIDTH, LAYERS, VOCABULARY = 64, 4, 160
EXPERTS = 6  # no other size is 6, so a matrix with that many rows is a router
MOST_PARAMETERS = 30e6

# A key is set wherever a config class declares it.
SIZES = {
    key: value
    for value, keys in [
        (
            WIDTH,
            "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim "
            "word_embed_proj_dim out_hidden_size projection_dim projector_hidden_size "
            "encoder_hidden_size text_hidden_size output_dim attention_hidden_size lru_width "
            "input_embedding_size output_embedding_size vision_output_dim vision_hidden_size "
            "projector_input_dim projector_output_dim merged_hidden_size mm_embed_dim "
            "output_proj_dims adapter_out_dim ple_embed_dim moe_hidden_size",
        ),
        (
            128,
            "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_ff dff "
            "dim_ff d_inner mlp_dim feed_forward_size intermediate_size_mlp "
            "dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size "
            "projection_intermediate_size shared_intermediate_size",
        ),
        (
            32,
            "head_dim global_head_dim swa_head_dim d_kv d_head dim_head kv_channels "
            "attention_head_size v_head_dim swa_v_head_dim q_lora_rank kv_lora_rank o_lora_rank "
            "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
            "indexer_head_dim mamba_head_dim mamba_d_head mamba_headdim time_step_rank "
            "mamba_dt_rank hidden_size_per_layer_input laurel_rank hc_lowrank router_hidden_size "
            "moe_latent_size",
        ),
        (
            16,
            "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state chunk_size "
            "mamba_chunk_size",
        ),
        (
            96,
            "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
            "shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim",
        ),
        (48, "qk_nope_head_dim"),
        (
            LAYERS,
            "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers "
            "mamba_num_heads mamba_n_heads",
        ),
        (
            2,
            "num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads "
            "encoder_attention_heads decoder_attention_heads swa_num_attention_heads "
            "swa_num_key_value_heads num_sliding_attention_heads linear_num_key_heads "
            "linear_num_value_heads linear_num_heads index_n_heads indexer_n_heads index_num_heads "
            "num_experts_per_tok moe_topk moe_k top_k_experts encoder_layers depth o_groups",
        ),
        (
            1,
            "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts "
            "num_shared_experts moe_num_shared_experts num_dense_layers",
        ),
        (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (
            VOCABULARY,
            "vocab_size unpadded_vocab_size decoder_vocab_size vocab_size_per_layer_input "
            "ngram_vocab_size_base",
        ),
        (128, "max_position_embeddings n_positions max_target_positions max_seq_len"),
    ]
    for key in keys.split()
}


def mrope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


def every(model_types, settings):
    return dict.fromkeys(model_types.split(), settings)


HYBRID = ["linear_attention", "full_attention"] * 2
ALTERNATING = ["sliding_attention", "full_attention"] * 2
INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4}

# What else a config needs to be valid, or to have every kind of layer.
CHANGES = {
    **every("qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text paddleocr_vl_text", mrope(4, 6, 6)),
    **every("glm4v_text glm_ocr_text cosmos3_edge_text", mrope(4, 6, 6)),
    **every("glm4v_moe_text hy_v4_vl_text", mrope(2, 3, 3)),
    **every("chameleon emu3", {"vocabulary_map": {"<image>": 3}}),
    **every("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [3, 2]}),
    **every("granite_speech_encoder granite_speech_plus_encoder", {"hidden_dim": WIDTH}),
    **every("blt_local_encoder blt_local_decoder", {"hidden_size_global": WIDTH}),
    "mistral_large4_text": {"kv_source_layers": None},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": mrope(4, 6, 6)["rope_parameters"]}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 64},
    "dots3_note_vision": {"adapter_in_dim": WIDTH},
    "ernie4_5_moe": {"moe_layer_end_index": LAYERS - 1},
    "ernie4_5_vl_moe_text": {**mrope(6, 6, 4), "moe_intermediate_size": [32, 32]},
    "falcon": {"num_kv_heads": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "inkling_vision": {"patch_size": 2, "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "kv_source_layers": [0, 1, 2, 1],
        "index_layers": [1],
        "index_num_heads": 1,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 0},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": [32] * 4},
    "qwen4_exp_text": {
        **INDEXER,
        "ple_layer_ids": [1],
        "split_ngram_parts": 2,
        "heads_per_ngram": 1,
        "eos_token_id": 2,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "hash_seed": 0},
    "step3p5": {"sliding_window": 16},
    "hunyuan_vl_text": mrope(4, 4, 4, 4),
    "wavtokenizer": {"codebook_dim": WIDTH},
    **every("emu3_vqgan janus_vqgan chameleon_vqgan", {"base_channels": 32}),
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def covering_layers(settings, count):
    """LAYERS of the `count` layers, in order: the last, and then one of each kind."""
    lists = [each for each in settings.values() if isinstance(each, list) and len(each) == count]
    kinds = {str([each[layer] for each in lists]): layer for layer in reversed(range(count))}
    wanted = dict.fromkeys([count - 1, *sorted(kinds.values()), *range(count)])
    return sorted(list(wanted)[:LAYERS])


def shrink(config, changes):
    """Settings for a tiny form of `config`. A dict among `changes` goes to its sub-config."""
    changes = {**CHANGES.get(config.model_type, {}), **changes}
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    values = {key: value for key, value in vars(config).items() if key in fields}
    count = getattr(config, "num_hidden_layers", None)
    layers = covering_layers(values, count) if isinstance(count, int) and count > LAYERS else None
    settings = {}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            inner = dict(changes.pop(key, {}))
            if "model_type" in inner:
                value = transformers.AutoConfig.for_model(inner["model_type"])
            settings[key] = {"model_type": value.model_type, **shrink(value, inner)}
        elif key in SIZES and not isinstance(value, list | tuple):
            settings[key] = SIZES[key]
        elif layers and isinstance(value, list) and len(value) == count:
            settings[key] = [SIZES.get(key, value[layer]) for layer in layers]
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            settings[key] = value if isinstance(value, int) and value < 4 else VOCABULARY - 1
    return copy.deepcopy({**settings, **changes})


def randomize(parameters):
    """Large enough for each layer to move the logits, and leaves no two rows alike."""
    for name, tensor in parameters:
        if tensor.ndim > 1 and tensor.is_floating_point() and "A_log" not in name:
            tensor.data.normal_(std=0.5 * WIDTH**-0.5)


def build(model_class, changes):
    """`changes` are config keys."""
    torch.manual_seed(0)
    default = transformers.AutoConfig.for_model(model_class.config_class.model_type)
    config = type(default)(**shrink(default, changes))
    with torch.device("meta"):
        size = model_class._from_config(copy.deepcopy(config))
    if size.num_parameters() > MOST_PARAMETERS:
        raise ValueError(f"it shrinks only to {size.num_parameters()} parameters")
    model = model_class._from_config(config).eval()
    randomize(model.named_parameters())
    return model
