/*
 * What lets a matrix aim at the original model. Z are its inputs in the partly quantized model and
 * X those in the original. With E what its outputs would miss of the original's, the cross term is
 * E'Z: solving with it moves the weights so as to cancel the part of E that Z predicts.
 */
#ifndef QUENCH_QUANT_CROSS_TERM_H
#define QUENCH_QUANT_CROSS_TERM_H

#include "engine/worker/arenas.h"

/* {0} is none. */
struct cross_term {
    /*
     * For an output projection E'Z itself, [rows, width]. For any other stage E = (X - Z) W', so
     * Z'(X - Z), [width, width], serves all of the stage's matrices.
     */
    struct matrix sums;
    bool of_output;
};

/* `rows` is the output projection's, or 0 for any other stage. */
struct cross_term cross_term_open(struct arenas *arenas, int64_t rows, int64_t width);
/* out = scale * the cross term on `weights`, which are the matrix's rows from `first_row` on; all
 * f32 */
void cross_term_of_rows(const struct cross_term *cross_term, struct device *device,
                        struct matrix weights, int64_t first_row, float scale, struct matrix out);

#endif
