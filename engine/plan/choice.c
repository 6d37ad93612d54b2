#include "engine/plan/choice.h"

#include <math.h>
#include <string.h>

#include "engine/plan/cards.h"
#include "engine/team/ranks.h"

/* Predictions are rough, so a card is left out only for a clear gain. */
static const double CLEAR_SHARE = 0.05, CLEAR_SECONDS = 1;

struct search {
    struct allotment *allotment;
    const struct allotted_work *work;
};

struct candidate {
    struct device_list list;
    struct memory_plan fit;
};

static struct candidate weigh(const struct search *search, struct device_list list,
                              struct quench_memory *layers)
{
    allotment_take(search->allotment, &list);
    return (struct candidate){list, allotment_fit(search->allotment, search->work, layers)};
}

static double seconds_of(const struct candidate *candidate)
{
    return candidate->fit.fits ? candidate->fit.demand.seconds : INFINITY;
}

static bool is_clearly_better(const struct candidate *one, const struct candidate *other)
{
    return seconds_of(one) + fmax(CLEAR_SHARE * seconds_of(one), CLEAR_SECONDS) < seconds_of(other);
}

static struct device_list without(struct device_list list, int place)
{
    list.count--;
    memmove(&list.cards[place], &list.cards[place + 1],
            (size_t)(list.count - place) * sizeof *list.cards);
    return list;
}

static struct device_list only(struct device_list list, int place)
{
    list.cards[0] = list.cards[place];
    list.count = 1;
    return list;
}

static struct devices card_at(const struct device_list *list, int place)
{
    struct device_list alone = only(*list, place);
    return devices_describe(&alone, 0);
}

/* The smallest card sets the layout and the slowest the pace, so one of those two goes. */
static struct candidate drop_one(const struct search *search, const struct device_list *list)
{
    int smallest = 0, slowest = 0;
    for (int i = 1; i < list->count; i++) {
        struct devices card = card_at(list, i);
        if (card.vram_budget <= card_at(list, smallest).vram_budget)
            smallest = i;
        if (card.speed.product_flops <= card_at(list, slowest).speed.product_flops)
            slowest = i;
    }
    struct candidate roomier = weigh(search, without(*list, smallest), NULL);
    if (slowest == smallest)
        return roomier;
    struct candidate faster = weigh(search, without(*list, slowest), NULL);
    return seconds_of(&faster) < seconds_of(&roomier) ? faster : roomier;
}

static struct candidate best_team(const struct search *search, const struct candidate *all)
{
    struct candidate best = *all;
    for (struct candidate next = *all; next.list.count > 1;) {
        next = drop_one(search, &next.list);
        if (is_clearly_better(&next, &best))
            best = next;
    }
    return best;
}

static struct candidate best_card(const struct search *search, const struct device_list *usable,
                                  const struct candidate *first)
{
    struct candidate best = *first;
    for (int i = 1; i < usable->count; i++) {
        struct candidate next = weigh(search, only(*usable, i), NULL);
        if (is_clearly_better(&next, &best))
            best = next;
    }
    return best;
}

/* A --max-vram that is too small is the user's to mend, and so is RAM that the CPU lacks too. */
static struct candidate cpu_if_it_helps(const struct search *search, const struct candidate *cards)
{
    int64_t max_vram = search->allotment->asked.max_vram, needed = cards->fit.min_vram_bytes;
    if (max_vram && max_vram < needed)
        return *cards;
    bool cards_are_full = devices_describe(&cards->list, 0).vram_budget < needed;
    struct candidate cpu = weigh(search, devices_cpu(), NULL);
    return cpu.fit.fits || cards_are_full ? cpu : *cards;
}

static bool has_card(const struct device_list *list, int card)
{
    for (int i = 0; i < list->count; i++)
        if (list->cards[i] == card)
            return true;
    return false;
}

static const char *why_slower(const struct card_state *state, const struct devices *chosen)
{
    static const double NEARLY = 0.9;
    if (state->busy)
        return "another program keeps it busy";
    if (state->speed.product_flops > 0 &&
        state->speed.product_flops < NEARLY * chosen->speed.product_flops)
        return "it is the slower card";
    if ((double)state->about.free_bytes < NEARLY * (double)chosen->vram_budget)
        return "it has less memory free";
    return "exchanging sums takes longer than a share of the work";
}

static void explain(int card, int64_t needed, bool ram_is_short, const struct devices *chosen,
                    struct notes *notes)
{
    struct card_state state = card_state(card);
    struct quench_error reason;
    if (card_can_serve(&state, needed, &reason) != QUENCH_OK)
        notes_add(notes, QUENCH_WARNING, "cuda:%d is left out: %s", card, reason.message);
    else if (ram_is_short || chosen->list.backend->uses_ram)
        notes_add(notes, QUENCH_WARNING,
                  "cuda:%d is left out: the RAM that its libraries take is over the budget", card);
    else
        notes_add(notes, QUENCH_WARNING,
                  "cuda:%d is left out: it would slow the work, as %s. Name it in --device to "
                  "use it",
                  card, why_slower(&state, chosen));
}

struct choice choose_devices(struct allotment *allotment, const struct allotted_work *work,
                             struct quench_memory *layers, struct notes *notes)
{
    struct search search = {allotment, work};
    struct device_list usable = devices_usable(&allotment->named, notes);
    struct candidate first = weigh(&search, work->knows_teams ? usable : only(usable, 0), layers);
    struct choice choice = {.fit = first.fit};
    /* Ranks have chosen together, each its one card. */
    if (usable.automatic && ranks_here()->size == 1) {
        bool ram_is_short = first.fit.min_ram_bytes > allotment->budget.ram;
        struct candidate best =
            work->knows_teams ? best_team(&search, &first) : best_card(&search, &usable, &first);
        if (!best.fit.fits)
            best = cpu_if_it_helps(&search, &best);
        choice.by_size =
            best.list.count != first.list.count || best.list.cards[0] != usable.cards[0];
        if (choice.by_size)
            choice.fit = weigh(&search, best.list, layers).fit;
        else
            allotment_take(allotment, &first.list);
        const struct device_list *wanted = best.list.automatic ? &first.list : &usable;
        for (int i = 0; i < wanted->count; i++)
            if (!has_card(&best.list, wanted->cards[i]))
                explain(wanted->cards[i], first.fit.min_vram_bytes, ram_is_short,
                        &allotment->devices, notes);
    }
    allotment_review(allotment, notes);
    return choice;
}
