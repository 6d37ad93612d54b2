#include "tests/unit/solver_problem.h"

#include <math.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "tests/unit/solver_reference.h"

double uniform(uint64_t *seed)
{
    return (double)(random_next(seed) >> 11) * 0x1p-52 - 1;
}

struct matrix hessian_of(const struct problem *p, const float *data)
{
    return (struct matrix){buffer_of(data), ELEMENT_F32, p->width, p->width,
                           hessian_stride(p->width)};
}

static struct matrix errors_of(const struct problem *p)
{
    return (struct matrix){buffer_of(p->errors), ELEMENT_F32, p->rows, p->width, p->stride};
}

float *element(const struct problem *p, float *hessian, int64_t i, int64_t j)
{
    return hessian + max64(i, j) * hessian_stride(p->width) + min64(i, j);
}

float *new_hessian(const struct problem *p, int64_t tokens, uint64_t seed)
{
    int64_t stride = hessian_stride(p->width);
    float *hessian = NEW(float, p->width *stride), *input = NEW(float, p->width);
    assert_true(hessian && input);
    for (int64_t i = 0; i < p->width; i++)
        for (int64_t j = i + 1; j < stride; j++)
            hessian[i * stride + j] = NAN;
    for (int64_t token = 0; token < tokens; token++) {
        double common = uniform(&seed);
        for (int64_t i = 0; i < p->width; i++) {
            input[i] = (float)((uniform(&seed) + common) * (double)(1 + i % 3));
            for (int64_t j = 0; j <= i; j++)
                hessian[i * stride + j] += input[i] * input[j];
        }
    }
    free(input);
    return hessian;
}

/* Groups in a scrambled order, and the columns inside each. 11 divides no size used here. */
static void scramble_order(struct problem *p)
{
    int64_t size = grid_group_size(&p->grid, p->width), step = 0;
    for (int64_t turn = 0; turn < p->groups; turn++) {
        int64_t first = (turn * 11 + 1) % p->groups * size, count = min64(size, p->width - first);
        for (int64_t i = 0; i < count; i++)
            p->order[step++] = (int32_t)(first + (i * 11 + 3) % count);
    }
}

static void open_device(struct problem *p, int threads)
{
    struct quench_error error;
    struct workload workload = {.hessian_width = p->width,
                                .longest_group = grid_group_size(&p->grid, p->width),
                                .quantized_rows = p->rows};
    p->workspace_bytes = variant->workspace_bytes(&workload, threads);
    assert_int_equal(cpu_open_variant(variant, threads, &p->device, &error), QUENCH_OK);
    assert_int_equal(p->device->allocate(p->device, p->workspace_bytes, &p->workspace, &error),
                     QUENCH_OK);
    memset(cpu_pointer(p->workspace), 0xff, (size_t)p->workspace_bytes);
    p->device->set_workspace(p->device, p->workspace, p->workspace_bytes);
}

struct problem new_problem(int64_t rows, int64_t width, struct grid grid, int threads)
{
    struct problem p = {.rows = rows, .width = width, .stride = width + threads, .grid = grid};
    p.groups = grid_group_count(&grid, width);
    p.hessian = new_hessian(&p, 100, 1);
    p.scale = 0.01F;
    p.added = NEW(float, width);
    p.order = NEW(int32_t, width);
    p.weights = NEW(float, rows *p.stride);
    p.errors = NEW(float, rows *p.stride);
    p.codes = NEW(uint8_t, rows * width);
    p.scales = NEW(float, rows *p.groups);
    p.zeros = NEW(float, rows *p.groups);
    p.units = NEW(float, rows *grid_unit_count(&grid, width) + 1);
    p.energies = NEW(float, rows);
    p.losses = NEW(float, rows);
    assert_true(p.added && p.order && p.weights && p.errors && p.codes && p.scales && p.zeros &&
                p.units && p.energies && p.losses);
    uint64_t seed = 2;
    for (int64_t column = 0; column < width; column++) {
        p.added[column] = (float)(0.2 + 0.1 * sin((double)column));
        for (int64_t row = 0; row < rows; row++)
            p.weights[row * p.stride + column] = (float)(0.05 * uniform(&seed) + 0.01);
    }
    scramble_order(&p);
    open_device(&p, threads);
    return p;
}

void free_problem(struct problem *p)
{
    struct quench_error error;
    assert_int_equal(p->device->finish(p->device, &error), QUENCH_OK);
    p->device->release(p->device, p->workspace, p->workspace_bytes);
    p->device->close(p->device);
    void *arrays[] = {p->hessian,  p->prior,      p->added,      p->order, p->weights,
                      p->errors,   p->codes,      p->scales,     p->zeros, p->units,
                      p->energies, p->cross_term, p->importance, p->losses};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
}

bool factor(const struct problem *p)
{
    int32_t failed = -1;
    DEVICE_RUN(p->device, factor, hessian_of(p, p->hessian), hessian_of(p, p->prior), p->scale,
               p->prior_scale, buffer_of(p->added), buffer_of(p->order),
               .failed = buffer_of(&failed));
    return !failed;
}

void quantize(const struct problem *p, bool sweep)
{
    memcpy(p->errors, p->weights, (size_t)(p->rows * p->stride) * sizeof(float));
    struct matrix cross_term = errors_of(p);
    cross_term.data = buffer_of(p->cross_term);
    DEVICE_RUN(p->device, quantize, errors_of(p), p->grid, hessian_of(p, sweep ? p->hessian : NULL),
               buffer_of(p->order), buffer_of(p->codes), buffer_of(p->scales), buffer_of(p->zeros),
               buffer_of(p->units), p->search_level, buffer_of(p->importance), cross_term,
               p->tensor_scale, buffer_of(p->losses), .gain = p->gain);
    DEVICE_RUN(p->device, energy, buffer_of(p->energies), errors_of(p), hessian_of(p, p->hessian),
               false);
}

double target_element(const struct problem *p, int64_t i, int64_t j)
{
    double prior = p->prior ? p->prior_scale * *element(p, p->prior, i, j) : 0;
    return p->scale * *element(p, p->hessian, i, j) + prior + (i == j ? p->added[i] : 0);
}

double *new_reference_factor(const struct problem *p)
{
    double *matrix = NEW(double, p->width * p->width);
    assert_non_null(matrix);
    for (int64_t i = 0; i < p->width; i++)
        for (int64_t j = 0; j < p->width; j++)
            matrix[i * p->width + j] = target_element(p, p->order[i], p->order[j]);
    reference_inverse_factor(matrix, p->width);
    return matrix;
}
