/* The keys of a GGUF file that is made from another. */
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/metadata.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/rotation.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/model/adapter.h"

static enum quench_status copy_key(struct gguf_writer *writer, const struct gguf *gguf,
                                   const struct gguf_key *key)
{
    char bytes[1 << 14];
    for (int64_t at = key->start; at < key->end; at += sizeof bytes) {
        int64_t count = min64(sizeof bytes, key->end - at);
        TRY(file_read(gguf->parts, at, bytes, count, writer->error));
        gguf_put_bytes(writer, bytes, count);
    }
    writer->key_count++;
    return QUENCH_OK;
}

bool gguf_inherits_keys(const struct quench_model *model)
{
    for (int kind = 0; model->adapter && kind < MODEL_FILE_COUNT; kind++)
        if (model->adapter->hides[kind])
            return false;
    return gguf_of_source(model) &&
           (!model->adapter ||
            model->adapter->model->info.vocabulary_size == model->info.vocabulary_size);
}

/* The architecture's keys are written afresh if the output holds other tensors than the source. */
enum quench_status gguf_inherit_keys(struct gguf_writer *writer, const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    const struct gguf *gguf = gguf_of_source(model);
    const char *architecture = gguf_family_of(model)->architecture;
    bool afresh = gguf_tensor(gguf, "blk.0.attn_kv_b.weight") ||
                  gguf_integer(gguf, gguf_name(NONE, architecture, ".nextn_predict_layers").text,
                               0) != contents_prediction_layers(qconfig);
    if (afresh) {
        gguf_put_metadata(writer, qconfig);
    } else {
        gguf_put_text(writer, "general.architecture", architecture);
        gguf_put_text(writer, "general.type", "model");
        gguf_put_u32(writer, "general.file_type", mix_find(qconfig->base_name)->file_type);
        gguf_put_u32(writer, "general.quantization_version", GGUF_QUANTIZATION_VERSION);
    }
    writer->prefix = NULL;
    for (const struct gguf_key *key = gguf->keys; key < gguf->keys + gguf->key_count; key++)
        if (!name_matches(key->name, "general.architecture general.type general.file_type "
                                     "general.quantization_version general.quantized_by "
                                     "general.alignment general.tensor_extra.* split.* quantize.* "
                                     "quench.* " GGUF_ROTATION "*") &&
            !(afresh && string_starts_with(key->name, architecture)))
            TRY(copy_key(writer, gguf, key));
    return QUENCH_OK;
}
