/*
 * The cross term of asymmetric calibration, as in GPTAQ and QEP. Z is a matrix's input in the
 * partly quantized model, X its input in the original, and E the original's output less W Z. GPTQ
 * with the cross term E'Z quantizes W + E'Z inverse(A) in place of W, which cancels the part of E
 * that is linear in Z.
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
/* out = scale * the cross term of `weights`, the matrix's rows from `first_row` on. All f32. */
void cross_term_of_rows(const struct cross_term *cross_term, struct device *device,
                        struct matrix weights, int64_t first_row, float scale, struct matrix out);

#endif
