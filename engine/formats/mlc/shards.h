/* Parameters placed in shards, which are bare tensors end to end. */
#ifndef QUENCH_FORMATS_MLC_SHARDS_H
#define QUENCH_FORMATS_MLC_SHARDS_H

#include "engine/formats/container.h"
#include "engine/formats/mlc/parameters.h"

/* A walk through the parameters. A parameter's codes and scales share a shard. */
struct mlc_walk {
    const struct qconfig *qconfig;
    int at;

    struct mlc_parameter parameter;
    int shard, tensor_count;
    struct stored_tensor tensors[MLC_MOST_TENSORS];
    int64_t offsets[MLC_MOST_TENSORS];
    int64_t filled; /* of the shard, with this parameter */
};

/* Start from {.qconfig = ...}. */
bool mlc_walk_next(struct mlc_walk *walk);

/* These fill the members of struct container that have the same names. */
struct layout_totals mlc_measure(const struct qconfig *qconfig);
enum quench_status mlc_lay_out(const struct qconfig *qconfig, struct layout *layout,
                               struct quench_error *error);
void mlc_list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context);

#endif
