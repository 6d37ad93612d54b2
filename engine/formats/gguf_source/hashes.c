/* The constants by which a GGUF file's n-gram tables are read. */
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/names.h"
#include "engine/formats/gguf_source/model.h"

enum { IDS_AT_ONCE = 4096 };

/* The architecture's list of that name, if it is of integers of that size. */
static const struct gguf_key *integers(const struct gguf *gguf, const char *name, int bytes)
{
    const char *architecture = gguf_text(gguf, "general.architecture", "");
    const struct gguf_key *key = gguf_key(gguf, gguf_name(NONE, architecture, name).text);
    return key && key->is_array && gguf_kind_bytes(key->kind) == bytes && key->kind != KIND_F32 &&
                   key->kind != KIND_F64
               ? key
               : NULL;
}

enum quench_status gguf_read_merged_ids(const struct gguf *gguf, int32_t *ids, int64_t *count,
                                        struct quench_error *error)
{
    const struct gguf_key *key = integers(gguf, ".engram.token_map", sizeof *ids);
    int64_t tokens = gguf_tensor(gguf, "token_embd.weight")->shape[1];
    bool sound = key && key->count == tokens;
    *count = 0;
    for (int64_t first = 0; sound && first < tokens; first += IDS_AT_ONCE) {
        int32_t room[IDS_AT_ONCE], *part = ids ? ids + first : room;
        int64_t length = min64(IDS_AT_ONCE, tokens - first);
        TRY(file_read(gguf->parts, key->items + 4 * first, part, 4 * length, error));
        for (int64_t i = 0; i < length; i++) {
            sound &= part[i] >= 0 && part[i] < tokens;
            *count = max64(*count, part[i] + 1LL);
        }
    }
    return sound ? QUENCH_OK
                 : FAIL_INPUT(error, "%s has no usable engram.token_map: download it again",
                              gguf->parts[0].path);
}

/* The list holds those of all tables in turn, each `offset` above the decoder's. */
static enum quench_status check_constants(const struct gguf *gguf, const char *name, int64_t table,
                                          const int64_t *wanted, int count, int64_t offset,
                                          struct quench_error *error)
{
    const struct gguf_key *key = integers(gguf, name, sizeof *wanted);
    int64_t stored[NGRAM_MOST_HEADS];
    bool same = key && key->count >= (table + 1) * count;
    if (same)
        TRY(file_read(gguf->parts, key->items + 8 * table * count, stored, 8LL * count, error));
    for (int i = 0; same && i < count; i++)
        same = stored[i] == wanted[i] + offset;
    return same ? QUENCH_OK
                : FAIL_INPUT(error, "%s has %s that no config can say: " GGUF_USE_ORIGINAL,
                             gguf->parts[0].path, name + 1);
}

enum quench_status gguf_read_hashes(struct quench_model *model, struct quench_error *error)
{
    const struct gguf *gguf = gguf_of_source(model);
    struct decoder *decoder = model->decoder;
    int64_t table = 0, rows = 0, count;
    for (int i = 0; i < decoder->sublayer_count; i++) {
        const struct ngram_hash *hash = decoder->sublayers[i].hash;
        if (!hash)
            continue;
        TRY(check_constants(gguf, ".ple.layer_multipliers", table, hash->multipliers, hash->orders,
                            0, error));
        TRY(check_constants(gguf, ".ple.head_vocab_sizes", table, hash->sizes, hash->heads, 0,
                            error));
        TRY(check_constants(gguf, ".ple.head_offsets", table++, hash->offsets, hash->heads, rows,
                            error));
        rows += sublayer_op(&decoder->sublayers[i], OP_NGRAMS)->weights[0].rows;
    }
    if (!decoder->merged_count)
        return QUENCH_OK;
    decoder->merged_ids = NEW(int32_t, decoder->vocabulary_size);
    model->table_bytes += decoder->vocabulary_size * (int64_t)sizeof *decoder->merged_ids;
    return decoder->merged_ids ? gguf_read_merged_ids(gguf, decoder->merged_ids, &count, error)
                               : FAIL_MEMORY(error);
}
