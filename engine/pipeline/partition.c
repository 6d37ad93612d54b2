#include "engine/pipeline/partition.h"

#include "engine/base/memory.h"
#include "engine/base/numbers.h"

int64_t partition_most_tokens(int64_t tokens, int64_t longest, int workers)
{
    return min64(tokens, divide_up(tokens, workers) + longest);
}

/* The first sample that starts at or after the worker's even share does. */
static int64_t first_sample(const struct samples *all, int worker, int workers)
{
    int64_t sample = 0;
    while (all->starts[sample] * workers < all->starts[all->count] * worker)
        sample++;
    return sample;
}

bool partition_open(struct partition *partition, const struct samples *all, const struct team *team)
{
    int64_t first = first_sample(all, team->rank, team->size);
    *partition =
        (struct partition){all->starts[all->count], all->starts[first], first, all, .own = *all};
    struct samples *own = &partition->own;
    own->ids += partition->first_token;
    own->count = first_sample(all, team->rank + 1, team->size) - first;
    own->starts = NEW(int64_t, own->count + 1);
    partition->bounds = NEW(int64_t, team->size + 1);
    if (!own->starts || !partition->bounds)
        return false;
    for (int64_t i = 0; i <= own->count; i++)
        own->starts[i] = all->starts[first + i] - partition->first_token;
    for (int i = 0; i <= team->size; i++)
        partition->bounds[i] = all->starts[first_sample(all, i, team->size)];
    return true;
}

void partition_close(struct partition *partition)
{
    free(partition->own.starts);
    free(partition->bounds);
}
