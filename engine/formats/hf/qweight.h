/* A module [N, K] as qweight, qzeros and scales, with G groups in a row: GPTQ's and AWQ's form. */
#ifndef QUENCH_FORMATS_HF_QWEIGHT_H
#define QUENCH_FORMATS_HF_QWEIGHT_H

#include "engine/formats/hf/interleaved.h"
#include "engine/formats/hf/inventory.h"
#include "engine/formats/hf/unpacking.h"

enum { QWEIGHT_CODES, QWEIGHT_ZEROS, QWEIGHT_SCALES, QWEIGHT_COLUMN_GROUPS };

struct qweight_style {
    const struct pack_order *codes, *zeros;
    bool zeros_less_one; /* each word of zeros is stored minus a word of ones */
    bool column_groups;  /* a g_idx is written */
};

/* These do the work of a module_packing, and of the container's members with their names. */
int qweight_packing(const struct qweight_style *style, const struct quench_module *module,
                    const struct grid *grid, struct stored_tensor *tensors);
enum quench_status qweight_write_rows(const struct qweight_style *style,
                                      const struct output *output, int module,
                                      const struct quantized_rows *rows,
                                      struct quench_error *error);
enum quench_status qweight_read_rows(const struct qweight_style *style, const struct output *output,
                                     int module, int64_t first_row, int64_t rows, float *values,
                                     struct quench_error *error);

/* And these of an unpacking's. */
enum quench_status qweight_find(const struct qweight_style *style,
                                const struct packed_folder *folder, int tensor,
                                struct found_matrix *found, struct quench_error *error);
enum quench_status qweight_read_packed(const struct qweight_style *style,
                                       const struct packed_folder *folder,
                                       const struct packed_tensor *packed,
                                       struct packed_request request, struct quench_error *error);
int qweight_predict(const struct qweight_style *style, const struct packed_folder *folder,
                    const struct quench_module *module, struct stored_tensor *tensors);

#endif
