/* A module's distribution, in two passes: range and mean, then moments and histogram. */
#include <math.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/observer.h"
#include "engine/model/model.h"

enum { CHUNK = 1 << 16 };

struct sums {
    struct quench_weight_stats *stats;
    double values, squares, fourths; /* the last two about the mean */
};

static void add_to_range(struct sums *sums, const float *values, int64_t count)
{
    struct quench_weight_stats *stats = sums->stats;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i])) {
            stats->non_finite++;
            continue;
        }
        stats->min = values[i] < stats->min ? values[i] : stats->min;
        stats->max = values[i] > stats->max ? values[i] : stats->max;
        sums->values += values[i];
    }
}

static void add_to_moments(struct sums *sums, const float *values, int64_t count)
{
    struct quench_weight_stats *stats = sums->stats;
    double bins_per_unit =
        stats->max > stats->min ? QUENCH_HISTOGRAM_BINS / (stats->max - stats->min) : 0;
    for (int64_t i = 0; i < count; i++) {
        /* Not only NaN: the file may have changed since the first pass. */
        if (!(values[i] >= stats->min && values[i] <= stats->max))
            continue;
        double square = (values[i] - stats->mean) * (values[i] - stats->mean);
        sums->squares += square;
        sums->fourths += square * square;
        int64_t bin = (int64_t)((values[i] - stats->min) * bins_per_unit);
        stats->histogram[min64(bin, QUENCH_HISTOGRAM_BINS - 1)]++;
    }
}

static enum quench_status scan(const struct quench_model *model, int module,
                               const struct quench_observer *observer, float *chunk,
                               struct sums *sums, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    struct quench_weight_stats *stats = sums->stats;
    int64_t step = divide_up(CHUNK, about->columns);
    for (int pass = 0; pass < 2; pass++) {
        for (int64_t row = 0; row < about->rows; row += step) {
            if (observer_tell(observer, about->name, pass * about->rows + row, 2 * about->rows,
                              error))
                return FAIL(error, QUENCH_STOPPED, "stopped while reading %s", about->name);
            int64_t rows = min64(step, about->rows - row);
            TRY(weights_read_f32_rows(&model->weights, module, row, rows, chunk, error));
            (pass == 0 ? add_to_range : add_to_moments)(sums, chunk, rows * about->columns);
        }
        stats->mean = sums->values / (double)max64(stats->count - stats->non_finite, 1);
    }
    return QUENCH_OK;
}

enum quench_status quench_model_stats(const struct quench_model *model, int module,
                                      const struct quench_observer *observer,
                                      struct quench_weight_stats *stats, struct quench_error *error)
{
    const struct module *matrix = &model->modules[module];
    *stats = (struct quench_weight_stats){
        .count = matrix->about.rows * matrix->about.columns, .min = INFINITY, .max = -INFINITY};
    struct sums sums = {.stats = stats};
    float *chunk = NEW(float, CHUNK + matrix->about.columns);
    enum quench_status status =
        chunk ? scan(model, module, observer, chunk, &sums, error) : FAIL_MEMORY(error);
    free(chunk);
    double finite = (double)(stats->count - stats->non_finite);
    if (stats->min > stats->max)
        stats->min = stats->max = 0;
    if (sums.squares > 0) {
        stats->deviation = sqrt(sums.squares / finite);
        stats->kurtosis = sums.fourths * finite / (sums.squares * sums.squares);
    }
    return status;
}
