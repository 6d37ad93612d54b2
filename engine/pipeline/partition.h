/* How a team divides the samples: each worker takes a run of them, about equal in tokens. */
#ifndef QUENCH_PIPELINE_PARTITION_H
#define QUENCH_PIPELINE_PARTITION_H

#include "engine/team/team.h"
#include "engine/text/samples.h"

struct partition {
    int64_t all_tokens;
    int64_t first_token, first_sample; /* of this worker's, among all */

    /* Only while working: */
    const struct samples *all;
    struct samples own; /* its tokens are counted from 0 */
    int64_t *bounds;    /* [workers + 1]: each one's first token, then all_tokens */
};

/* No worker gets more tokens than this. */
int64_t partition_most_tokens(int64_t tokens, int64_t longest, int workers);
/* False if memory runs out. Close it in either case. */
bool partition_open(struct partition *partition, const struct samples *all,
                    const struct team *team);
void partition_close(struct partition *partition);

#endif
