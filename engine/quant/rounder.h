/* Quantizes tiles of weight rows, by GPTQ's sweep or to nearest, and measures the error. */
#ifndef QUENCH_QUANT_ROUNDER_H
#define QUENCH_QUANT_ROUNDER_H

#include "engine/quant/factoring.h"

struct rounder {
    struct worker *worker;
    struct grid grid;
    struct matrix weights; /* f32: where the caller puts a tile */
    struct buffer codes, scales, zeros, units, row_sums;
    /* On the host, for each row: of the weights, of the errors. Then the errors' ridge loss. */
    float *weight_sums, *error_sums, *ridge_sum;
};

/* Sums over tiles, on the calibration inputs X if there are any, else with X the identity. */
struct loss {
    double squared_error;       /* |(W - Q) X|^2 */
    double squared_weight;      /* |W X|^2 */
    double lp_error, lp_weight; /* HQQ only: the sums of |W - Q| and |W| to LP_POWER */
};

struct rounder rounder_open(struct arenas *arenas, int64_t rows, int64_t columns,
                            const struct grid *grid);
/* Whether the loss will be measured on calibration inputs. `factoring` may be NULL. */
bool rounder_measures_output(const struct factoring *factoring);
/* Gives `op` the rounder's grid and buffers, and the factor if there is a usable one. */
void rounder_prepare(const struct rounder *rounder, const struct factoring *factoring,
                     struct quantize_op *op);
/* Before that operation, and after it. Neither waits for the device. */
void rounder_measure_weights(const struct rounder *rounder, struct matrix tile,
                             const struct factoring *factoring);
void rounder_measure_errors(const struct rounder *rounder, const struct quantize_op *done,
                            const struct factoring *factoring);
/* After those and worker_finish: adds the tile's part. */
void rounder_add_loss(const struct rounder *rounder, const struct quantize_op *done,
                      const struct factoring *factoring, struct loss *loss);
/* Whether the error follows from the sweep's own loss, as a rule, without a product. */
bool rounder_derives_loss(const struct stage_stats *stats, const struct quantize_op *op);

#endif
