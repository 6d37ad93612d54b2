/* What this process knows of each CUDA card: its memory, its speed, and why it cannot be used. */
#ifndef QUENCH_PLAN_CARDS_H
#define QUENCH_PLAN_CARDS_H

#include "kernels/kernels.h"

struct card_state {
    struct card_description about;
    struct device_speed speed; /* as last timed; 0 until it has passed its self-test */
    bool busy;                 /* it was far slower then than it has been */
    struct quench_error fault; /* unless its status is OK */
};

/* 0 if there are none, and then `why` says why. */
int cards_count(struct quench_error *why);
/* Asking a card is slow, so a thread remembers its free memory until cards_forget. */
struct card_state card_state(int card);
void cards_forget(void);
/* Fails, with the reason, if the card has a fault, or less free than `needed` or than any job
 * takes. */
enum quench_status card_can_serve(const struct card_state *state, int64_t needed,
                                  struct quench_error *error);
/*
 * Runs the self-test on those that have not passed it, all at once. With `retime` it times the
 * others again, since another program may be using them.
 */
void cards_try(const int *cards, int count, bool retime);
/* Gives up the contexts of all other cards. */
void cards_keep_only(const int *cards, int count);

#endif
