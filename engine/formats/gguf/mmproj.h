/* The file beside a model that holds its vision and audio towers, unquantized. */
#ifndef QUENCH_FORMATS_GGUF_MMPROJ_H
#define QUENCH_FORMATS_GGUF_MMPROJ_H

#include "engine/base/notes.h"
#include "engine/formats/gguf/contents.h"
#include "engine/formats/gguf/writer.h"

/* Whether the output has an mmproj file that holds this source tensor. */
bool mmproj_holds(const struct qconfig *qconfig, int tensor);
/* Its tensors, with their types and bytes; none if there is no such file. */
enum quench_status mmproj_visit(const struct qconfig *qconfig, content_visitor *visit,
                                void *context, struct quench_error *error);
/* Reads the image processor's files. */
enum quench_status mmproj_put_keys(struct gguf_writer *writer, const struct qconfig *qconfig);
/* Fills in what only the tokenizer tells. */
enum quench_status mmproj_complete(const struct quench_model *model, struct content *content,
                                   struct quench_error *error);
void mmproj_review(const struct qconfig *qconfig, struct notes *notes);

#endif
