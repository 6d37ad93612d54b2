#include "engine/formats/hf/kv_scales.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/formats/hf/sharding.h"

const char *const KV_SCALE_SUFFIXES[2] = {".k_scale", ".v_scale"};

/* The module that gives the layer's keys, or NONE. */
static int keys_module(const struct decoder *decoder, int layer)
{
    if (decoder_op(decoder, layer, OP_ATTENTION)->kind != OP_ATTENTION)
        return NONE;
    int keys = decoder_find(decoder, layer, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_K);
    return keys != NONE ? keys
                        : decoder_find(decoder, layer, QUENCH_BLOCK_ATTENTION, QUENCH_ROLE_QKV);
}

const char *kv_scales_objection(const struct quench_model *model)
{
    const struct decoder *decoder = model->decoder;
    if (!decoder)
        return "calibration cannot run on it";
    int caches = 0;
    for (int layer = 0; layer < decoder->layer_count; layer++) {
        const struct op *op = decoder_op(decoder, layer, OP_ATTENTION);
        if (op->kind != OP_ATTENTION)
            continue;
        if (!op->attention.cached)
            return "some of its layers use another's cache";
        if (op->in[3] || op->in[4] || keys_module(decoder, layer) == NONE)
            return "its attention is latent or sparse, and each server caches that in its own way";
        caches++;
    }
    return caches ? NULL : "none of its layers has a KV cache";
}

bool kv_scales_stem(const struct quench_model *model, int layer, char stem[LONGEST_TENSOR_NAME + 1])
{
    int keys = keys_module(model->decoder, layer);
    if (keys == NONE)
        return false;
    const char *name = model->modules[keys].about.name;
    snprintf(stem, LONGEST_TENSOR_NAME + 1, "%.*s", (int)(strrchr(name, '.') - name), name);
    return true;
}

/* The layer's k_scale, or with `side` 1 its v_scale; or NONE. */
static int find_scale(const struct quench_model *model, const struct checkpoint *checkpoint,
                      int layer, int side)
{
    char name[2 * LONGEST_TENSOR_NAME];
    if (!kv_scales_stem(model, layer, name))
        return NONE;
    stpcpy(name + strlen(name), KV_SCALE_SUFFIXES[side]);
    return checkpoint_find(checkpoint, name);
}

bool kv_scales_are_copied(const struct quench_model *model)
{
    for (int i = 0; i < 2 * model->decoder->layer_count; i++)
        if (find_scale(model, &model->checkpoint, i / 2, i % 2) != NONE)
            return true;
    return false;
}

enum quench_status kv_scales_write(const struct output *output,
                                   const struct quench_similarity *layers,
                                   struct quench_error *error)
{
    enum element type = output->qconfig->model->float_type;
    for (struct tour tour = tour_start(output->qconfig, &output->layout); tour_next(&tour);) {
        for (int side = 0; tour.item.kind == ITEM_CACHE && side < 2; side++) {
            float scale =
                stored_scale(type, (float)layers[tour.item.index].cache_peaks[side] / E4M3_LARGEST);
            if (!isfinite(scale))
                return FAIL_INPUT(
                    error,
                    "the %s of %s are not finite in calibration: if the checkpoint is "
                    "damaged, fetch it again; or leave out --kv-cache",
                    side ? "values" : "keys", tour.item.name);
            TRY(floats_write((struct position){&output->files[tour.shard], tour.offsets[side]},
                             type, &scale, 1, error));
        }
    }
    return QUENCH_OK;
}

/* A scale that the checkpoint lacks is 1 in the servers. */
static enum quench_status read_scale(const struct checkpoint *checkpoint, int tensor, float *scale,
                                     struct quench_error *error)
{
    *scale = tensor == NONE ? 1 : 0;
    enum element type;
    if (tensor == NONE)
        return QUENCH_OK;
    const struct tensor *stored = &checkpoint->tensors[tensor];
    if (tensor_type_element(stored->type, &type) && tensor_elements(stored) == 1)
        TRY(checkpoint_read_floats(checkpoint, tensor, 0, scale, 1, error));
    if (*scale > 0 && isfinite(*scale))
        return QUENCH_OK;
    return FAIL_INPUT(
        error,
        "%s is not one positive number, as kv_cache_scheme calls for: download the model again",
        stored->name);
}

enum quench_status kv_scales_read(const struct quench_model *model, const json_t *quantization,
                                  const struct checkpoint *checkpoint, struct cache_scales *layers,
                                  struct quench_error *error)
{
    const json_t *scheme = json_object_get(quantization, "kv_cache_scheme");
    if (!json_says(scheme, "type", "float") || !json_says(scheme, "strategy", "tensor") ||
        json_whole(scheme, "num_bits", 0) != 8 ||
        json_is_true(json_object_get(scheme, "dynamic")) || kv_scales_objection(model))
        return QUENCH_OK;
    for (int i = 0; i < 2 * model->decoder->layer_count; i++)
        TRY(read_scale(checkpoint, find_scale(model, checkpoint, i / 2, i % 2),
                       &layers[i / 2].of[i % 2], error));
    return QUENCH_OK;
}
