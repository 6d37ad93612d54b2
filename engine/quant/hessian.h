/* GPTQ's Hessian: X'X over an input's calibration tokens. An imatrix needs only its diagonal. */
#ifndef QUENCH_QUANT_HESSIAN_H
#define QUENCH_QUANT_HESSIAN_H

#include "engine/worker/arenas.h"

struct hessian {
    struct worker *worker;
    struct matrix sums;    /* without rows if only the diagonal is kept */
    struct buffer words;   /* f32 [width], for the diagonal */
    struct buffer squares; /* f32 [width]: the sums, if only the diagonal is kept */
    float *diagonal;       /* on the host, as of the last hessian_read */
    int64_t tokens;
};

int64_t hessian_bytes(int64_t width);
struct hessian hessian_open(struct arenas *arenas, int64_t width);
struct hessian hessian_open_diagonal(struct arenas *arenas, int64_t width);
/* in: bf16 [T, width] */
void hessian_add(struct hessian *hessian, struct matrix in);
/* Brings the diagonal to the host, which waits for the device. */
void hessian_read(const struct hessian *hessian);
double hessian_mean_diagonal(const struct hessian *hessian);

#endif
