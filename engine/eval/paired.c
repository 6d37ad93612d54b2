/*
 * Whether two evaluations on the same tokens differ by more than noise: Student's paired t-test.
 * Neighbouring tokens are not independent, so the pairs are the means of long blocks of them.
 */
#include <math.h>

#include "engine/quench.h"

/* The two-sided 95% point of Student's t, by its Cornish-Fisher series: within 1% from 3 on. */
static double critical_value(double freedom)
{
    return 1.96 + (2.3723 + (2.8225 + 2.5558 / freedom) / freedom) / freedom;
}

struct quench_pairing quench_evaluation_pair(const struct quench_evaluation *first,
                                             const struct quench_evaluation *other)
{
    int count = first && other && first->fingerprint == other->fingerprint &&
                        first->block_count == other->block_count
                    ? first->block_count
                    : 0;
    if (count < 4)
        return (struct quench_pairing){NAN, NAN, false};
    double sum = 0, squares = 0;
    for (int i = 0; i < count; i++) {
        double gap = (double)other->block_kl[i] - first->block_kl[i];
        sum += gap;
        squares += gap * gap;
    }
    double error = sqrt(fmax(squares - sum * sum / count, 0) / (count - 1) / count);
    double difference = other->kl_mean - first->kl_mean, margin = critical_value(count - 1) * error;
    return (struct quench_pairing){difference, margin, fabs(difference) > margin};
}
