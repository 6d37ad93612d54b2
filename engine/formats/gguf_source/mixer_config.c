/* The inverse of gguf/mixer_keys.c: recurrent layers, indexers, streams and n-gram tables. */
#include "engine/formats/gguf_source/reading.h"

enum { TABLE_PARTS = 128, TABLE_ROW_MULTIPLE = 128 }; /* as in Qwen3.8-Flash-Next */

/* config.json's key, and the file's. */
static const char *const RENAMED[][2] = {
    {"linear_conv_kernel_dim", "ssm.conv_kernel"},
    {"linear_key_head_dim", "ssm.state_size"},
    {"linear_value_head_dim", "ssm.state_size"},
    {"linear_num_key_heads", "ssm.group_count"},
    {"linear_num_value_heads", "ssm.time_step_rank"},
    {"full_attention_interval", "full_attention_interval"},
    {"linear_head_dim", "kda.head_dim"},
    {"linear_lower_bound", "kda.gate_lower_bound"},
    {"conv_kernel", "ssm.conv_kernel"},
    {"ssm_state_size", "ssm.state_size"},
    {"n_groups", "ssm.group_count"},
    {"mamba_num_heads", "ssm.time_step_rank"},
    {"conv_L_cache", "shortconv.l_cache"},

    {"index_n_heads", "attention.indexer.head_count"},
    {"index_head_dim", "attention.indexer.key_length"},
    {"index_topk", "attention.indexer.top_k"},
    {"indexer_budget", "attention.indexer.top_k"},
    {"index_topk_blocks", "attention.indexer.top_k"},
    {"index_kpool", "attention.indexer.kpool"},
    {"index_block_size", "attention.indexer.block_size"},
    {"index_local_blocks", "attention.indexer.local_blocks"},

    {"compress_ratios", "attention.compress_ratios"},
    {"compress_rope_theta", "attention.compress_rope_freq_base"},
    {"o_groups", "attention.output_group_count"},
    {"o_lora_rank", "attention.output_lora_rank"},
    {"num_hash_layers", "hash_layer_count"},
    {"kv_source_layer_ids", "attention.kv_source_layers"},
    {"index_source_layer_ids", "attention.indexer.source_layers"},
    {"candidate_source_layer_id", "attention.indexer.candidate_source_layer"},
    {"candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks"},
    {"candidate_block_size", "attention.indexer.candidate_block_size"},

    {"hc_mult", "hyper_connection.count"},
    {"hc_count", "hyper_connection.count"},
    {"hc_eps", "hyper_connection.epsilon"},
    {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
    {"hc_lowrank", "hyper_connection.low_rank"},
    {"attn_res_block_size", "attn_res.block_size"},

    {"ngram_size", "ple.ngram_size"},
    {"heads_per_ngram", "ple.heads_per_ngram"},
    {"ple_conv_kernel_size", "ple.conv_kernel"},
    {"engram_layer_ids", "ple.layers"},
    {"engram_max_ngram_size", "ple.ngram_size"},
    {"engram_n_heads", "ple.heads_per_ngram"},
    {"engram_head_dim", "embedding_length_per_layer_input"},
    {"engram_pad_token_id", "engram.pad_token_id"},
};

static void put_recurrent(struct reading *self)
{
    int first = 0;
    while (first < self->layers && !tensor_of(self, first, "ssm_a"))
        first++;
    int64_t heads = of_layer(self, "ssm.time_step_rank", 0, 0);
    put_integer(self, "mamba_head_dim", of_layer(self, "ssm.inner_size", 0, 0) / max64(heads, 1));
    put(self, "use_conv_bias", json_boolean(tensor_of(self, first, "ssm_conv1d.bias")));
    if (self->traits->sigmoid_gate)
        put(self, "output_gate_type", json_string("sigmoid"));
    if (!family_reads(self, "linear_lower_bound"))
        return;
    put_integer(self, "linear_num_heads", size_of(self, first, "ssm_beta.weight", 1));
    if (!json_object_get(self->keys, "kda.gate_lower_bound")) {
        put(self, "linear_lower_bound", json_null());
        set(self, self->config, "safe_gate", json_false());
    }
    if (!family_reads(self, "attn_res_block_size"))
        return;
    json_t *full = json_array();
    for (int i = 0; i < self->layers; i++)
        if (!tensor_of(self, i, "ssm_a"))
            append(self, full, json_integer(i + 1));
    set(self, self->config, "full_attn_layers", full);
    set(self, self->config, "use_full_rank_gate", json_true());
}

static void put_indexers(struct reading *self)
{
    json_t *types = json_array();
    int64_t ratio = 0;
    for (int i = 0; i < self->layers; i++) {
        bool own = tensor_of(self, i, "indexer.proj.weight") || tensor_of(self, i, "ssm_a");
        append(self, types,
               json_string(of_layer(self, "attention.indexer.types", i, own) ? "full" : "shared"));
        int64_t pooled = of_layer(self, "attention.compress_ratios", i, 0);
        require(self,
                !family_reads(self, "indexer_compress_ratio") || tensor_of(self, i, "ssm_a") ||
                    (pooled && (!ratio || pooled == ratio)),
                "has attention.compress_ratios that leave an indexer unused, or that differ");
        ratio = max64(ratio, pooled);
    }
    put(self, "indexer_types", types);
    put_integer(self, "indexer_compress_ratio", ratio);
    require(self, of_layer(self, "attention.indexer.kpool_select_tail", 0, 1),
            "has an indexer that hides the unfinished group");
}

static void put_qwen_table(struct reading *self, const json_t *layers, int64_t heads)
{
    json_t *numbers = json_array();
    for (size_t i = 0; i < json_array_size(layers); i++)
        append(self, numbers, json_integer(of_layer(self, "ple.layers", (int)i, 0) + 1));
    put(self, "ple_layer_ids", numbers);
    put_integer(self, "ple_embed_dim",
                heads * of_layer(self, "embedding_length_per_layer_input", 0, 0));
    int64_t rows = size_of(self, NONE, "per_layer_token_embd.weight", 1),
            used = of_layer(self, "ple.head_offsets", (int)heads - 1, 0) +
                   of_layer(self, "ple.head_vocab_sizes", (int)heads - 1, 0);
    bool usual = rows == round_up(used, TABLE_ROW_MULTIPLE);
    put_integer(self, "make_ngram_vocab_size_divisible_by", usual ? TABLE_ROW_MULTIPLE : rows);
    put_integer(self, "split_ngram_parts", usual ? TABLE_PARTS : 1);
    copy(self, self->config, "eos_token_id", "ple.eos_token_id");
}

/* The hashes' constants follow from the first prime. hashes.c holds them to the file's. */
static void put_ngrams(struct reading *self)
{
    const json_t *layers = json_object_get(self->keys, "ple.layers"),
                 *sizes = json_object_get(self->keys, "ple.head_vocab_sizes");
    size_t tables = json_array_size(layers), heads = tables ? json_array_size(sizes) / tables : 0;
    if (!tables || !require(self, heads, "has no ple.head_vocab_sizes"))
        return;
    put(self, "ngram_vocab_size_base", json_incref(json_array_get(sizes, 0)));
    put(self, "engram_vocab_size", json_incref(json_array_get(sizes, 0)));
    if (family_reads(self, "ple_layer_ids")) {
        put_qwen_table(self, layers, (int64_t)heads);
        return;
    }
    json_t *rows = json_array();
    for (size_t table = 0; table < tables; table++) {
        int64_t sum = 0;
        for (size_t head = table * heads; head < (table + 1) * heads; head++)
            sum += of_layer(self, "ple.head_vocab_sizes", (int)head, 0);
        append(self, rows, json_integer(sum));
    }
    put(self, "engram_num_embeddings", rows);
    int64_t count = 0;
    if (self->status == QUENCH_OK)
        self->status = gguf_read_merged_ids(self->gguf, NULL, &count, self->error);
    put_integer(self, "engram_compressed_vocab_size", count);
}

void gguf_config_put_mixers(struct reading *self)
{
    for (int i = 0; i < COUNT_OF(RENAMED); i++)
        if (json_object_get(self->keys, RENAMED[i][1]))
            put(self, RENAMED[i][0], json_incref(json_object_get(self->keys, RENAMED[i][1])));
    put_recurrent(self);
    put_indexers(self);
    put_ngrams(self);
}
