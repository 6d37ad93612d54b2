/*
 * A task takes a model through its layers, in phases. Run without a device, it only lays out its
 * buffers and adds up its work, which is the prediction; with one, it does the work in exactly
 * those buffers. Every worker of a team runs the same task, over its share of the samples.
 */
#ifndef QUENCH_PIPELINE_PIPELINE_H
#define QUENCH_PIPELINE_PIPELINE_H

#include "engine/forward/forward.h"
#include "engine/pipeline/partition.h"

enum { SHARES = 64 };

/* What experts gather, in the order of its claim to a card. Two models' experts read the first. */
enum expert_input { ORIGINAL_INPUT, OWN_INPUT, RESIDUAL_ERROR, EXPERT_INPUTS };

/* Where data lives. No choice here changes a result. */
struct strategy {
    bool hold_weights;    /* see engine/forward/held.h */
    bool recompute_inner; /* the inputs of o_proj and down_proj are computed twice, and not kept */
    bool keep_narrow;     /* but for those that are no wider than the residual */
    bool spill_inner;     /* they are spilled */
    bool spill_pooled;    /* and what a team's experts need of all tokens */
    bool spill_states;    /* and the hidden states */
    /* In SHARES of what is spilled: so much stays, and so much of the rest lies in RAM. */
    int on_device, in_ram;
    /* The former for what experts only gather: SHARES for each expert_input in turn. */
    int inputs_on_device;
    bool stream_weights; /* as in struct forward */
    int batch;           /* matrices that are swept at once; 0 counts as 1 */
};

static inline int strategy_share(const struct strategy *strategy, bool spilled)
{
    return spilled ? strategy->on_device : SHARES;
}

enum { MOST_BATCHED = 8 };

struct pipeline_setup {
    const struct quench_model *model;
    const struct backend *backend;
    struct device_speed speed;    /* of each worker; {0} for the backend's own */
    int threads;                  /* of each worker */
    int workers;                  /* 0 counts as 1. More are only for a task that knows of teams. */
    bool ranked;                  /* each worker is a process; else all are threads of this one */
    int cards[TEAM_MOST_WORKERS]; /* of this process's workers */
    struct strategy strategy;
    int64_t tokens, longest; /* of all samples, and of the longest one; 0 without samples */
    int64_t sink_samples;    /* the last so many of the team's tokens */
};

static inline int setup_workers_here(const struct pipeline_setup *setup)
{
    return setup->ranked || !setup->workers ? 1 : setup->workers;
}

/* Of products and of sweeps. A card needs more work in one call than a cache would hold. */
static inline int64_t setup_tile_rows(const struct pipeline_setup *setup)
{
    return setup->backend->uses_ram ? WEIGHT_TILE_ROWS : CARD_TILE_ROWS;
}

/* The most that a task takes of each kind of space on any one worker, and its time. */
struct demand {
    int64_t device_bytes, host_bytes, scratch_bytes;
    int64_t hessian_bytes, snapshot_bytes;
    struct workload workload, host_workload;
    uint64_t ran_on_host; /* as in struct worker */
    double seconds;
    int worst_layer;
    struct quench_memory worst; /* on the device */
};

/* Of the CPU, where it runs operations that the backend lacks. */
static inline int64_t demand_host_workspace(const struct demand *demand,
                                            const struct pipeline_setup *setup)
{
    return demand->ran_on_host
               ? round_up(cpu_backend.workspace_bytes(&demand->host_workload, setup->threads),
                          ARENA_ALIGNMENT)
               : 0;
}

struct pipeline;

struct pipeline_task {
    void (*run)(struct pipeline *pipeline, struct arenas arenas, void *context);
    void *context;
};

struct task_position {
    int worker;
    int layer;  /* NONE outside the layers */
    int expert; /* NONE outside the routed experts */
    const char *phase;
    double seconds_done; /* in the predicted seconds of struct demand */
};

/* Hears of every step, from each worker's own thread. Any status but OK ends the task. */
struct monitor {
    enum quench_status (*step)(void *context, const struct task_position *position,
                               struct quench_error *error);
    void *context;
};

struct pipeline {
    struct pipeline_setup
        setup; /* its tokens are this worker's; while counting, the most that any has */
    struct worker worker, host; /* the latter: see struct worker */
    struct team *team;
    struct partition partition;
    bool independent;                   /* workers have separate work, so none has peers */
    void *send_buffer, *receive_buffer; /* on the host, for a team's collectives */
    struct buffer packed_buffer;        /* and on the device */
    const struct peer_link *peer_links; /* optional: see peer_sums.h */
    int64_t capacity;                   /* tokens in the largest batch */
    struct task_position position;
    double phase_start, phase_seconds;

    /* While counting: */
    struct demand demand;
    struct quench_memory *layers; /* optional: each layer's worst phase */
    double repeats;               /* how often the phases now being counted will run */

    /* While working: */
    const struct samples *samples; /* this worker's */
    bool sink_samples_dropped;     /* no pass reaches them any more: see sinks.h */
    struct monitor monitor;
    struct file scratch;
};

/* `layers` is optional, and has room for each layer of the model. */
struct demand pipeline_count(const struct pipeline_setup *setup, struct pipeline_task task,
                             struct quench_memory *layers);

struct pipeline_args {
    struct pipeline_setup setup;
    struct demand demand; /* as counted for this task, or for one with more left to do */
    const struct samples *samples;
    const char *scratch_folder;
    struct monitor monitor;
    struct team *ranks; /* with setup.ranked */
};

enum quench_status pipeline_run(const struct pipeline_args *args, struct pipeline_task task,
                                struct quench_error *error);

static inline bool pipeline_counting(const struct pipeline *pipeline)
{
    return !pipeline->worker.device;
}

/* Of the whole team, those that came from the calibration text. The sink samples follow them. */
static inline int64_t pipeline_text_tokens(const struct pipeline *pipeline)
{
    return pipeline->partition.all_tokens - pipeline->setup.sink_samples;
}

static inline int64_t pipeline_live_sink_samples(const struct pipeline *pipeline)
{
    return pipeline->sink_samples_dropped ? 0 : pipeline->setup.sink_samples;
}

/* The workers that share the present work, this one among them. The first writes the results. */
struct peers {
    int rank, count;
};

static inline struct peers pipeline_peers(const struct pipeline *pipeline)
{
    return pipeline->independent ? (struct peers){0, 1}
                                 : (struct peers){pipeline->team->rank, pipeline->team->size};
}

/*
 * Moves `batch`, which starts as {0}, on to the next one. False at the end, or on failure. Sink
 * samples have batches of their own, since the residual's error is clipped by the batch's median.
 */
bool pipeline_next_batch(struct pipeline *pipeline, struct batch *batch);

#endif
