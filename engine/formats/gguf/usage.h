/* The keys that say how a model is used: its sampling defaults, and an embedding model's pooling.
 */
#ifndef QUENCH_FORMATS_GGUF_USAGE_H
#define QUENCH_FORMATS_GGUF_USAGE_H

#include "engine/base/notes.h"
#include "engine/formats/gguf/writer.h"
#include "engine/model/model.h"

/* `generation` is the model's generation config. Fails on what llama.cpp would do otherwise. */
enum quench_status gguf_put_usage(struct gguf_writer *writer, const struct quench_model *model,
                                  const json_t *generation);
/* The same failures, as refusals. */
void gguf_check_usage(const struct quench_model *model, struct notes *notes);

#endif
