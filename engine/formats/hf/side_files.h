/* All of a Hugging Face folder but its weights. */
#ifndef QUENCH_FORMATS_HF_SIDE_FILES_H
#define QUENCH_FORMATS_HF_SIDE_FILES_H

#include "engine/formats/container.h"

/* Their bytes, which it adds to the totals. It names what stays behind, and refuses what it must.
 */
int64_t side_files_measure(const struct container *container, const struct qconfig *qconfig,
                           struct layout_totals *totals, struct notes *notes);

/*
 * Copies the files of side_list.h, and writes a config.json that describes the output.
 * `quantization` becomes its quantization_config; NULL means none.
 */
enum quench_status side_files_write(const struct output *output, json_t *quantization,
                                    struct quench_error *error);
/* The same, but it gives that config, which the caller releases, in place of writing it. */
enum quench_status side_files_config(const struct output *output, json_t **config,
                                     struct quench_error *error);
/* The copying alone, with no config.json. */
enum quench_status side_files_copy(const struct output *output, struct quench_error *error);

#endif
