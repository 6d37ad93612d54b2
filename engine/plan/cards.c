#include "engine/plan/cards.h"

#include <pthread.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "engine/team/team.h"
#include "kernels/selftest/selftest.h"

/* A card that another program keeps at work serves each about half of the time. */
static const double BUSY_SHARE = 0.7;

static struct known_card {
    struct card_state state;     /* its fault is what describing it met */
    struct quench_error failure; /* of its self-test or timing */
} known[TEAM_MOST_WORKERS];
static pthread_mutex_t known_lock = PTHREAD_MUTEX_INITIALIZER;

/* A job has a thread of its own, and so sees the cards as they are when it starts. */
static _Thread_local struct seen_card {
    bool described, tried;
    int64_t free_bytes;
} seen[TEAM_MOST_WORKERS];

int cards_count(struct quench_error *why)
{
    int count = 0;
    return quench_card_count(&count, why) == QUENCH_OK ? (int)min64(count, TEAM_MOST_WORKERS) : 0;
}

static void describe(int card, struct card_state *state)
{
    struct quench_error *fault = &state->fault;
    const struct backend *backend = backend_find(cuda_backend.name);
    fault->status = backend->check_card(card, fault);
    if (fault->status == QUENCH_OK)
        fault->status = backend->describe_card(card, &state->about, fault);
    if (fault->status != QUENCH_OK)
        fault->status = QUENCH_BAD_INPUT;
    else if (!(state->speed.product_flops > 0))
        selftest_recall(&state->about, &state->speed);
    seen[card].described = true;
    seen[card].free_bytes = state->about.free_bytes;
}

struct card_state card_state(int card)
{
    pthread_mutex_lock(&known_lock);
    if (!seen[card].described)
        describe(card, &known[card].state);
    struct card_state state = known[card].state;
    if (state.fault.status == QUENCH_OK)
        state.fault = known[card].failure;
    pthread_mutex_unlock(&known_lock);
    state.about.free_bytes = seen[card].free_bytes;
    return state;
}

void cards_forget(void)
{
    memset(seen, 0, sizeof seen);
}

enum quench_status card_can_serve(const struct card_state *state, int64_t needed,
                                  struct quench_error *error)
{
    int64_t free_bytes = state->about.free_bytes;
    if (state->fault.status != QUENCH_OK) {
        *error = state->fault;
        return error->status;
    }
    if (free_bytes >= max64(needed, cuda_backend.card_overhead_bytes))
        return QUENCH_OK;
    return FAIL(error, QUENCH_NO_FIT, "it has only %s free, and this needs %s%s",
                quench_format_size(free_bytes).text, needed ? "" : "over ",
                quench_format_size(max64(needed, cuda_backend.card_overhead_bytes)).text);
}

struct trial {
    int cards[TEAM_MOST_WORKERS];
    bool passed[TEAM_MOST_WORKERS];
};

static void try_card(void *context, struct team *team)
{
    const struct trial *trial = context;
    int card = trial->cards[team->rank];
    struct quench_error failure;
    struct quench_card report = {0};
    struct device_speed speed = {0}, best;
    if (trial->passed[team->rank]) {
        failure.status = selftest_retime(&cuda_backend, card, &speed, &failure);
    } else {
        failure.status = selftest_repeat(&cuda_backend, card, SELFTEST_QUICK, &report, &failure);
        speed.product_flops = report.product_flops;
        speed.solver_flops = report.solver_flops;
    }
    pthread_mutex_lock(&known_lock);
    struct card_state *state = &known[card].state;
    known[card].failure = failure;
    if (failure.status == QUENCH_OK) {
        state->speed = speed;
        state->busy = selftest_recall(&state->about, &best) &&
                      speed.product_flops < BUSY_SHARE * best.product_flops;
    }
    pthread_mutex_unlock(&known_lock);
}

/* A shortage of memory passes, and so does not stand in the way of a later job. */
static void forgive_shortage(int card)
{
    pthread_mutex_lock(&known_lock);
    if (known[card].failure.status == QUENCH_STOPPED)
        known[card].failure.status = QUENCH_OK;
    pthread_mutex_unlock(&known_lock);
}

void cards_try(const int *cards, int count, bool retime)
{
    struct trial trial;
    struct quench_error ignored;
    int size = 0;
    for (int i = 0; i < count && !system_variable(SELFTEST_WAIVER); i++) {
        if (seen[cards[i]].tried)
            continue;
        seen[cards[i]].tried = true;
        forgive_shortage(cards[i]);
        struct card_state state = card_state(cards[i]);
        trial.cards[size] = cards[i];
        trial.passed[size] = state.speed.product_flops > 0;
        size += card_can_serve(&state, 0, &ignored) == QUENCH_OK && (retime || !trial.passed[size]);
    }
    /* Without threads nothing is learnt here, and each worker still requires its card's test. */
    if (size)
        (void)team_of_threads(size, try_card, &trial, &ignored);
}

void cards_keep_only(const int *cards, int count)
{
    bool kept[TEAM_MOST_WORKERS] = {false};
    for (int i = 0; i < count; i++)
        kept[cards[i]] = true;
    for (int card = 0; card < TEAM_MOST_WORKERS && cuda_backend.let_go; card++)
        if (!kept[card])
            cuda_backend.let_go(card);
}

void quench_cards_let_go(void)
{
    cards_keep_only(NULL, 0);
}
