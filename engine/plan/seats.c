#include "engine/plan/seats.h"

#include <stdio.h>
#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/plan/cards.h"
#include "engine/team/ranks.h"

/* What a rank tells the others in each round. */
struct offer {
    int count;
    uint64_t cards[TEAM_MOST_WORKERS]; /* that it could take, under names that all ranks share */
    char warning[512];                 /* if not empty, its cards have changed for this reason */
};

static struct seat seat;
static bool seated;

/* A card that is not there can still be planned for. */
static uint64_t name_of(int card, int visible)
{
    char uuid[CARD_UUID_BYTES] = "";
    if (card < visible)
        cuda_backend.name_card(card, uuid);
    uint64_t machine = hash_string(0, ranks_here()->host);
    return uuid[0] ? hash_string(machine, uuid) : hash_number(machine, (uint64_t)card);
}

static int count_equal(const uint64_t *names, int count, uint64_t name)
{
    int equal = 0;
    for (int i = 0; i < count; i++)
        equal += names[i] == name;
    return equal;
}

/*
 * Each takes the first of its cards that has the fewest ranks so far, and those with the fewest
 * cards choose first. Returns this rank's place in its offer, or -1.
 */
static int deal(const struct offer *offers, uint64_t *taken)
{
    const struct ranks *ranks = ranks_here();
    int own = -1;
    memset(taken, 0, (size_t)ranks->size * sizeof *taken);
    for (int count = 1; count <= TEAM_MOST_WORKERS; count++) {
        for (int rank = 0; rank < ranks->size; rank++) {
            const uint64_t *cards = offers[rank].cards;
            int best = 0;
            if (offers[rank].count != count)
                continue;
            for (int i = 1; i < count; i++)
                if (count_equal(taken, ranks->size, cards[i]) <
                    count_equal(taken, ranks->size, cards[best]))
                    best = i;
            taken[rank] = cards[best];
            own = rank == ranks->rank ? best : own;
        }
    }
    return own;
}

/* Says whether any rank had news. */
static bool exchange(struct offer *own, struct offer *offers)
{
    bool news = false;
    ranks_gather(own, offers, sizeof *own);
    for (int rank = 0; rank < ranks_here()->size; rank++) {
        if (offers[rank].warning[0])
            notes_add(&seat.notes, QUENCH_WARNING, "%s", offers[rank].warning);
        news |= offers[rank].warning[0] != 0;
    }
    own->warning[0] = 0;
    return news;
}

/* Tries this rank's card, and under auto strikes it from the lists if it cannot serve. */
static void try_seat(struct device_list *list, struct offer *own, int place, int64_t needed)
{
    struct quench_error reason;
    devices_try(&(struct device_list){list->backend, .count = 1, .cards = {seat.card}});
    if (!list->automatic)
        return;
    struct card_state state = card_state(seat.card);
    state.about.free_bytes /= seat.sharers;
    if (card_can_serve(&state, needed, &reason) == QUENCH_OK)
        return;
    snprintf(own->warning, sizeof own->warning, "%s: cuda:%d is left out: %.380s",
             ranks_here()->label, seat.card, reason.message);
    size_t later = (size_t)(--own->count - place);
    memmove(&own->cards[place], &own->cards[place + 1], later * sizeof *own->cards);
    memmove(&list->cards[place], &list->cards[place + 1], later * sizeof *list->cards);
}

static void warn_of_idle_or_shared(const struct offer *own, const uint64_t *taken)
{
    int ranks = 0;
    for (int i = 0; i < own->count; i++)
        ranks += count_equal(taken, ranks_here()->size, own->cards[i]);
    if (ranks != own->count)
        notes_add(&seat.notes, QUENCH_WARNING,
                  "this machine has %d ranks for %d cards, and each rank uses one: start as many "
                  "ranks as there are cards",
                  ranks, own->count);
}

void seats_take(const struct device_list *named, int64_t needed)
{
    static struct offer offers[TEAM_MOST_WORKERS];
    uint64_t taken[TEAM_MOST_WORKERS];
    struct device_list list = *named;
    struct offer own = {.count = list.backend->uses_ram ? 0 : list.count};
    struct quench_error reason;
    int visible = cards_count(&reason);
    notes_free(&seat.notes);
    seat = (struct seat){0};
    if (!visible && list.automatic && list.backend->has_driver())
        snprintf(own.warning, sizeof own.warning, "%s: no card is used: %.380s",
                 ranks_here()->label, reason.message);
    for (int i = 0; i < own.count; i++)
        own.cards[i] = name_of(list.cards[i], visible);
    exchange(&own, offers);
    do {
        int place = deal(offers, taken);
        seat.card = place < 0 ? -1 : list.cards[place];
        seat.sharers = place < 0 ? 1 : count_equal(taken, ranks_here()->size, own.cards[place]);
        cards_keep_only(&seat.card, place >= 0);
        ranks_barrier(); /* a card in exclusive mode is now free for its new rank */
        if (place >= 0)
            try_seat(&list, &own, place, needed);
    } while (exchange(&own, offers));
    warn_of_idle_or_shared(&own, taken);
    seated = true;
}

const struct seat *seat_here(void)
{
    return seated ? &seat : NULL;
}
