/* The weights of a model that is a GGUF file. */
#ifndef QUENCH_FORMATS_GGUF_SOURCE_WEIGHTS_H
#define QUENCH_FORMATS_GGUF_SOURCE_WEIGHTS_H

#include "engine/formats/gguf/matrix.h"

/* Where a module's rows lie: in one tensor, or cut in two. */
struct gguf_place {
    const struct gguf_tensor *tensors[2];
    struct slab slabs[2];
};

/* Start from {0}, and open `gguf`. */
struct gguf_source {
    struct gguf gguf;
    void *reader;              /* gguf_reader_format's */
    struct gguf_place *places; /* one for each module */
    struct checkpoint stored;  /* the file's tensors as bytes, for hashes and listings */
    struct source_scheme schemes[GGUF_TYPE_LIMIT][2]; /* without codes, and with */
};

/* Makes the model, whose tensors were derived from its config, a view of the file. */
enum quench_status gguf_source_attach(struct gguf_source *source, struct quench_model *model,
                                      struct quench_error *error);
void gguf_source_close(void *context);

#endif
