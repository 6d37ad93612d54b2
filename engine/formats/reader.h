/* Reads a finished checkpoint, quench's or another tool's, as the weights of a known model. */
#ifndef QUENCH_FORMATS_READER_H
#define QUENCH_FORMATS_READER_H

#include "engine/model/model.h"

struct reader;

/*
 * `model` is the original: its module and tensor numbers address the checkpoint at `path`. Fails,
 * naming it, if a tensor that the decoder needs is missing there or has another shape.
 */
enum quench_status reader_open(const char *path, const struct quench_model *model,
                               struct reader **result, struct quench_error *error);
/* From now on the weights come with this adapter applied. */
enum quench_status reader_adapt(struct reader *reader, const char *folder,
                                struct quench_error *error);
void reader_close(struct reader *reader);
/* RAM that the open reader holds. */
int64_t reader_table_bytes(const struct reader *reader);

/* It decodes quantized modules, and reads other tensors only whole. */
const struct weight_source *reader_weights(const struct reader *reader);

#endif
