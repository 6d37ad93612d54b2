/*
 * Keeps a bounded choice of the windows that it is offered, so that the whole text is never in
 * memory. Sources come one after another and end up with equal shares, as far as they can fill
 * them.
 */
#ifndef QUENCH_TEXT_PICKER_H
#define QUENCH_TEXT_PICKER_H

#include "engine/text/samples.h"
#include "engine/text/tokenizer/steps.h"

struct share {
    int32_t *slots;
    int64_t kept, capacity, seen;
    bool in_order; /* it keeps its first windows, instead of a uniform choice */
};

struct window {
    int32_t length;
    bool cut;     /* from a longer row */
    uint8_t kind; /* an enum quench_text_kind, in the bundled text */
};

struct picker {
    int64_t count, length;
    uint64_t random;
    int32_t *ids; /* [kept + 1, length]: the last row is the window being filled */
    struct window *windows;
    int64_t id_capacity, window_capacity, kept;
    struct window filling;
    struct share *shares, *share; /* all, and the present one */
    bool failed;                  /* memory ran out */
};

/* Free it whatever the outcome. */
bool picker_open(struct picker *picker, const struct sample_request *request, int source_count);
void picker_free(struct picker *picker, int source_count);

/* Adds to the window being filled, behind the start tokens, which must leave room. */
void picker_add(struct picker *picker, const struct start_tokens *start, int32_t id);
/* Keeps that window or not, and starts the next. */
void picker_offer(struct picker *picker);
/* Whether the present share can grow, at no cost to fairness. */
bool picker_has_room(const struct picker *picker);
/* Whether the next window would be kept. If not, it counts as offered. */
bool picker_wants_next(struct picker *picker);
/* Closes up the gaps after short windows, and hands the ids over. */
bool picker_pack(struct picker *picker, struct samples *samples);

#endif
