/*
 * The scales of a KV cache in FP8: k_scale and v_scale, each [1], in each attention's own module.
 * A server divides keys, after their norm and RoPE, and values by them before it rounds to E4M3.
 */
#ifndef QUENCH_FORMATS_HF_KV_SCALES_H
#define QUENCH_FORMATS_HF_KV_SCALES_H

#include "engine/formats/container.h"

extern const char *const KV_SCALE_SUFFIXES[2];

/* NULL if every layer with attention caches its own keys and values, as they are; else why not. */
const char *kv_scales_objection(const struct quench_model *model);
/* The name of the layer's attention. False if the layer has no cache. */
bool kv_scales_stem(const struct quench_model *model, int layer,
                    char stem[LONGEST_TENSOR_NAME + 1]);
/* Whether the source has such tensors already, which an output would copy. */
bool kv_scales_are_copied(const struct quench_model *model);

/* As struct container's write_cache_scales. */
enum quench_status kv_scales_write(const struct output *output,
                                   const struct quench_similarity *layers,
                                   struct quench_error *error);
/* Fills in each layer's, if the quantization_config asks for such a cache. It may be NULL. */
enum quench_status kv_scales_read(const struct quench_model *model, const json_t *quantization,
                                  const struct checkpoint *checkpoint, struct cache_scales *layers,
                                  struct quench_error *error);

#endif
