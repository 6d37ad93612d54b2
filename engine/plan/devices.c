#include "engine/plan/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/system.h"
#include "engine/plan/cards.h"
#include "engine/plan/seats.h"
#include "engine/team/ranks.h"
#include "kernels/selftest/selftest.h"

static const int64_t ASSUMED_CARD_BYTES = 24 * GIB;
enum { UNNUMBERED = -1, LONGEST_KIND = 16 };

/* Adds one of "cpu", "cuda" or "cuda:1", which ends at a comma. False if it is none of those. */
static bool add_device(struct device_list *devices, const char *text)
{
    char kind[LONGEST_KIND];
    size_t length = strcspn(text, ":,");
    snprintf(kind, sizeof kind, "%.*s", (int)length, text);
    const struct backend *backend = backend_find(kind);
    long card = UNNUMBERED;
    if (backend && !backend->uses_ram && text[length] == ':') {
        size_t digits = strspn(text + length + 1, "0123456789");
        card = digits ? strtol(text + length + 1, NULL, 10) : TEAM_MOST_WORKERS;
        length += 1 + digits;
    }
    if (!backend || (text[length] && text[length] != ',') || card >= TEAM_MOST_WORKERS)
        return false;
    devices->backend = backend;
    devices->cards[devices->count++] = (int)card;
    return true;
}

static enum quench_status parse(const char *list, struct device_list *devices,
                                struct quench_error *error)
{
    for (const char *text = list; text; text = strchr(text, ',') ? strchr(text, ',') + 1 : NULL) {
        const struct backend *before = devices->backend;
        if (devices->count == TEAM_MOST_WORKERS)
            return FAIL_INPUT(error, "--device names over %d devices: name fewer",
                              TEAM_MOST_WORKERS);
        if (!add_device(devices, text))
            return FAIL_INPUT(error, "unknown device '%s': use auto, cpu or cuda:0,cuda:1", list);
        if (before && before != devices->backend)
            return FAIL_INPUT(error,
                              "'%s' mixes kinds of device, and workers get equal shares: name "
                              "only cards, or only cpu",
                              list);
        int last = devices->cards[devices->count - 1];
        for (int i = 0; !devices->backend->uses_ram && i < devices->count - 1; i++)
            if (devices->cards[i] == last || devices->cards[i] == UNNUMBERED || last == UNNUMBERED)
                return FAIL_INPUT(
                    error, "'%s' names a card twice: name each once, as in cuda:0,cuda:1", list);
    }
    return QUENCH_OK;
}

enum quench_status devices_named(const char *device, struct device_list *list,
                                 struct quench_error *error)
{
    *list = (struct device_list){.automatic = !device || !device[0] || strcmp(device, "auto") == 0};
    TRY(parse(list->automatic ? cuda_backend.name : device, list, error));
    if (list->backend->uses_ram || list->cards[0] != UNNUMBERED)
        return QUENCH_OK;
    list->count = (int)max64(cards_count(&(struct quench_error){0}), !list->automatic);
    for (int i = 0; i < list->count; i++)
        list->cards[i] = i;
    return QUENCH_OK;
}

struct device_list devices_cpu(void)
{
    return (struct device_list){&cpu_backend, .count = 1, .cards = {UNNUMBERED}};
}

static struct device_list usable_cards(const struct device_list *named, struct notes *notes)
{
    struct device_list usable = {named->backend, .automatic = true};
    struct quench_error reason;
    if (!cards_count(&reason) && named->backend->has_driver())
        notes_add(notes, QUENCH_WARNING, "no card is used: %s", reason.message);
    /* Until the ranks have their seats, the first card stands for this one's. */
    int most = ranks_here()->size > 1 ? 1 : named->count;
    for (int i = 0; i < named->count && usable.count < most; i++) {
        struct card_state state = card_state(named->cards[i]);
        if (card_can_serve(&state, 0, &reason) == QUENCH_OK)
            usable.cards[usable.count++] = named->cards[i];
        else
            notes_add(notes, QUENCH_WARNING, "cuda:%d is left out: %s", named->cards[i],
                      reason.message);
    }
    return usable.count ? usable : devices_cpu();
}

struct device_list devices_usable(const struct device_list *named, struct notes *notes)
{
    const struct seat *seat = named->backend->uses_ram ? NULL : seat_here();
    for (int64_t i = 0; seat && i < seat->notes.count; i++)
        notes_add(notes, QUENCH_WARNING, "%s", seat->notes.items[i].text);
    if (seat && seat->card < 0)
        return devices_cpu();
    if (seat)
        return (struct device_list){named->backend, named->automatic, 1, {seat->card}};
    struct device_list usable = named->automatic ? usable_cards(named, notes) : *named;
    usable.count = ranks_here()->size > 1 ? 1 : usable.count;
    return usable;
}

void devices_try(const struct device_list *list)
{
    int present[TEAM_MOST_WORKERS], count = 0;
    int visible = list->backend->uses_ram ? 0 : cards_count(&(struct quench_error){0});
    for (int i = 0; visible && i < list->count; i++)
        if (list->cards[i] < visible)
            present[count++] = list->cards[i];
    cards_try(present, count, list->automatic && count > 1);
}

/* A card that is not there, or cannot be used, is planned for as the assumed model. */
static struct card_state state_for_planning(struct devices *devices, int card)
{
    struct quench_error *unavailable = &devices->unavailable;
    struct card_state assumed = {.about.free_bytes = ASSUMED_CARD_BYTES};
    int visible = cards_count(unavailable);
    if (visible && card >= visible)
        error_set(unavailable, QUENCH_BAD_INPUT,
                  "there is no cuda:%d, since the last card is cuda:%d", card, visible - 1);
    if (card >= visible)
        return assumed;
    struct card_state state = card_state(card);
    /* A shortage of memory is the run's to meet, since that can be resumed. */
    if (state.fault.status == QUENCH_OK || state.fault.status == QUENCH_STOPPED)
        return state;
    *unavailable = state.fault;
    return assumed;
}

static void note_speed(struct devices *devices, const struct card_state *state, bool first)
{
    const struct backend *backend = devices->list.backend;
    struct device_speed speed = backend->speed();
    bool measured = state->speed.product_flops > 0;
    if (measured) {
        speed.product_flops = state->speed.product_flops;
        speed.solver_flops = state->speed.solver_flops;
    }
    if (!first && speed.product_flops >= devices->speed.product_flops)
        return;
    devices->speed = speed;
    devices->speed_measured = measured;
    snprintf(devices->speed_of, sizeof devices->speed_of, "%s",
             measured ? state->about.name : backend->assumed_card);
}

static void describe_cards(struct devices *devices, int64_t max_vram)
{
    const struct device_list *list = &devices->list;
    int sharers = seat_here() ? seat_here()->sharers : 1;
    devices->vram_budget = INT64_MAX;
    for (int i = 0; i < list->count; i++) {
        struct card_state state = state_for_planning(devices, list->cards[i]);
        int64_t share = state.about.free_bytes / sharers;
        devices->budgets[i] = !max_vram         ? share
                              : list->automatic ? min64(max_vram, share)
                                                : max_vram;
        devices->vram_budget = min64(devices->vram_budget, devices->budgets[i]);
        devices->unified |= state.about.unified;
        note_speed(devices, &state, i == 0);
    }
}

struct devices devices_describe(const struct device_list *list, int64_t max_vram)
{
    struct devices devices = {.list = *list};
    for (int i = 0; i < list->count; i++) {
        size_t length = strlen(devices.name), left = sizeof devices.name - length;
        const char *comma = i ? "," : "", *kind = list->backend->name;
        if (list->backend->uses_ram)
            snprintf(devices.name + length, left, "%s%s", comma, kind);
        else
            snprintf(devices.name + length, left, "%s%s:%d", comma, kind, list->cards[i]);
    }
    if (!list->backend->uses_ram)
        describe_cards(&devices, max_vram);
    return devices;
}

void devices_review(const struct devices *devices, struct notes *notes)
{
    const struct device_list *list = &devices->list;
    if (list->backend->uses_ram)
        return;
    if (devices->unavailable.status != QUENCH_OK) {
        notes_add(notes, QUENCH_WARNING,
                  "%s; the figures are estimates for cards of %s, and a run needs another --device",
                  devices->unavailable.message, quench_format_size(devices->vram_budget).text);
        return;
    }
    if (system_variable(SELFTEST_WAIVER))
        notes_add(notes, QUENCH_WARNING,
                  SELFTEST_WAIVER " is set, so nothing shows that the cards give right results");
    for (int i = 0; i < list->count; i++) {
        struct card_state state = card_state(list->cards[i]);
        if (state.about.warning[0])
            notes_add(notes, QUENCH_WARNING, "%s", state.about.warning);
    }
}

enum quench_status devices_check(const struct devices *devices, struct quench_error *error)
{
    const struct quench_error *unavailable = &devices->unavailable;
    if (unavailable->status == QUENCH_OK)
        return QUENCH_OK;
    return FAIL(
        error, unavailable->status, "cannot run on %s: %s%s", devices->name, unavailable->message,
        strstr(unavailable->message, "--device") ? "" : "; use --device cpu or other cards");
}

void devices_variant(const struct devices *devices, char *text, size_t size)
{
    struct cpu_description cpu;
    struct quench_error ignored;
    if (!devices->list.backend->uses_ram)
        snprintf(text, size, "%s", card_state(devices->list.cards[0]).about.name);
    else
        snprintf(text, size, "%s", cpu_describe(&cpu, &ignored) == QUENCH_OK ? cpu.variant : "");
}

void devices_let_others_go(const struct devices *devices)
{
    const struct device_list *list = &devices->list;
    cards_keep_only(list->cards, list->backend->uses_ram ? 0 : list->count);
}
