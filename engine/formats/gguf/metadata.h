/* The keys that tell llama.cpp a model's shape, and whether they can. */
#ifndef QUENCH_FORMATS_GGUF_METADATA_H
#define QUENCH_FORMATS_GGUF_METADATA_H

#include "engine/base/notes.h"
#include "engine/formats/gguf/writer.h"
#include "engine/formats/scheme.h"

/* Refuses a model that llama.cpp would not load or would run as another, and warns of the rest. */
void gguf_check_model(const struct quench_model *model, struct notes *notes);

/* Under "general." and the architecture's name. */
void gguf_put_metadata(struct gguf_writer *writer, const struct qconfig *qconfig);

/* The model's, but no longer than a sliding window that llama.cpp would ignore. */
int64_t gguf_context_length(const struct quench_model *model);
/* N if every layer but each Nth has a sliding window, and else 0. */
int gguf_window_period(const struct decoder *decoder);
int gguf_leading_dense_layers(const struct decoder *decoder);
/* The last so many layers read the keys and values of earlier ones. */
int gguf_sharing_layers(const struct decoder *decoder);
bool gguf_is_latent(const struct decoder *decoder);
/* From either spelling of the config; NULL if it is absent. */
const json_t *gguf_rope_parameter(const struct quench_model *model, const char *key);

#endif
