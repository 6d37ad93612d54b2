/* The arithmetic of route_op for one token. Both backends compile it. */
#ifndef QUENCH_KERNELS_ROUTING_H
#define QUENCH_KERNELS_ROUTING_H

#include <math.h>

#include "kernels/kernels.h"

static inline float routing_sigmoid(float value)
{
    return 1 / (1 + expf(-value));
}

static inline int64_t first_largest(const float *values, int64_t count)
{
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

static inline void logits_to_scores(const struct routing *routing, float *values)
{
    if (routing->kind != ROUTING_SOFTMAX) {
        for (int i = 0; i < routing->expert_count; i++)
            values[i] = routing->kind == ROUTING_SIGMOID
                            ? routing_sigmoid(values[i])
                            : sqrtf(values[i] > 20 ? values[i] : log1pf(expf(values[i])));
        return;
    }
    float largest = values[first_largest(values, routing->expert_count)], sum = 0;
    for (int i = 0; i < routing->expert_count; i++) {
        values[i] = expf(values[i] - largest);
        sum += values[i];
    }
    for (int i = 0; i < routing->expert_count; i++)
        values[i] /= sum;
}

/* Rates each group by its two best experts, and rules out those of all but the best groups. */
static inline void drop_groups(const struct routing *routing, float *ranks)
{
    int64_t size = routing->expert_count / routing->group_count;
    float *ratings = ranks + routing->expert_count;
    for (int group = 0; group < routing->group_count; group++) {
        const float *members = ranks + group * size;
        int64_t best = first_largest(members, size);
        float second = size > 1 ? -INFINITY : 0;
        for (int64_t i = 0; i < size; i++)
            second = i == best ? second : fmaxf(second, members[i]);
        ratings[group] = members[best] + second;
    }
    for (int kept = 0; kept < routing->kept_groups; kept++)
        ratings[first_largest(ratings, routing->group_count)] = -INFINITY;
    for (int64_t i = 0; i < routing->group_count * size; i++)
        ranks[i] = ratings[i / size] == -INFINITY ? ranks[i] : -INFINITY;
}

/* One token's rows of the operation's buffers. */
struct token_routing {
    float *scores, *ranks;
    const float *correction, *factors;
    struct expert_choice *choices;
};

static inline void choose_experts(const struct route_op *op, struct token_routing token)
{
    const struct routing *routing = &op->routing;
    bool finite = true;
    logits_to_scores(routing, token.scores);
    for (int i = 0; i < routing->expert_count; i++) {
        token.ranks[i] = token.scores[i] + token.correction[i];
        finite &= fabsf(token.ranks[i]) < INFINITY;
    }
    for (int i = 0; !finite && i < routing->active_count; i++) {
        token.choices[i].expert = -1;
        token.choices[i].gate = 0;
    }
    if (!finite)
        return;
    if (routing->kept_groups < routing->group_count)
        drop_groups(routing, token.ranks);
    float sum = 0;
    for (int i = 0; i < routing->active_count; i++) {
        struct expert_choice *choice = &token.choices[i];
        if (!op->given)
            choice->expert = (int32_t)first_largest(token.ranks, routing->expert_count);
        token.ranks[choice->expert] = -INFINITY;
        choice->gate = token.scores[choice->expert];
        sum += choice->gate;
    }
    float factor = routing->scale / (routing->renormalise ? sum + 1e-20F : 1);
    for (int i = 0; i < routing->active_count; i++)
        token.choices[i].gate *= factor * token.factors[token.choices[i].expert];
}

#endif
