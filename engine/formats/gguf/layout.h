/* Where a GGUF output's tensors go, in one file or in parts, and the headers that say so. */
#ifndef QUENCH_FORMATS_GGUF_LAYOUT_H
#define QUENCH_FORMATS_GGUF_LAYOUT_H

#include "engine/formats/container.h"
#include "engine/formats/gguf/contents.h"

/* A layout's details. */
struct gguf_layout {
    struct content *contents; /* with their tensors complete */
    int64_t count, capacity;
    int64_t model_count; /* the first so many; the rest are the mmproj file's, which is the last */
    int parts;           /* of the model */
};

/* As in struct container. */
struct layout_totals gguf_measure(const struct qconfig *qconfig);
enum quench_status gguf_lay_out(const struct qconfig *qconfig, struct layout *layout,
                                struct quench_error *error);
void gguf_free_details(void *details);
void gguf_list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context);
enum quench_status gguf_write_frame(const struct output *output, struct quench_error *error);

#endif
