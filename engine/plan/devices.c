#include "engine/plan/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/team/ranks.h"

static const int64_t ASSUMED_CARD_BYTES = 24 * GIB;
enum { UNNUMBERED = -1, LONGEST_KIND = 16 };

/* A job has a thread of its own, and so sees the cards as they are when it starts. */
static _Thread_local struct known_card {
    int64_t free_bytes; /* 0 until it is asked */
    char name[40];
} known[TEAM_MOST_WORKERS];

static int64_t free_bytes_of(const struct backend *backend, int card,
                             struct quench_error *unavailable)
{
    struct card_description description;
    if (known[card].free_bytes)
        return known[card].free_bytes;
    if (backend->describe_card(card, &description, unavailable) != QUENCH_OK)
        return ASSUMED_CARD_BYTES;
    snprintf(known[card].name, sizeof known[card].name, "%.39s", description.name);
    return known[card].free_bytes = description.free_bytes;
}

void devices_forget(void)
{
    memset(known, 0, sizeof known);
}

/* Adds one of "cpu", "cuda" or "cuda:1", which ends at a comma. False if it is none of those. */
static bool add_device(struct devices *devices, const char *text)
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

static enum quench_status parse(const char *list, struct devices *devices,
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

/* 0 if there are none, and then `unavailable` says why. */
static int count_visible(const struct backend *backend, struct quench_error *unavailable)
{
    int count = 0;
    if (!backend->count_cards)
        error_set(unavailable, QUENCH_BAD_INPUT, "this build has no CUDA");
    else if (backend->count_cards(&count, unavailable) != QUENCH_OK)
        count = 0;
    return (int)min64(count, TEAM_MOST_WORKERS);
}

/* Every card that can serve, else the CPU. An old card that drives the display is common. */
static void take_usable_cards(struct devices *devices, struct notes *notes)
{
    struct quench_error reason;
    int visible = count_visible(&cuda_backend, &reason);
    for (int card = 0; card < visible; card++) {
        if (cuda_backend.check_card(card, &reason) == QUENCH_OK)
            devices->cards[devices->count++] = card;
        else
            notes_add(notes, QUENCH_WARNING, "cuda:%d is left out: %s", card, reason.message);
    }
    devices->backend = &cuda_backend;
    if (!devices->count)
        add_device(devices, cpu_backend.name);
}

/* A rank is one worker. Those that see the same cards take them in turn. Returns how many share. */
static int keep_own_device(struct devices *devices, struct notes *notes)
{
    const struct ranks *ranks = ranks_here();
    int count = devices->count, own = ranks->card_rank % count;
    devices->cards[0] = devices->cards[own];
    devices->count = 1;
    if (devices->backend->uses_ram)
        return 1;
    if (ranks->on_cards != count)
        notes_add(notes, QUENCH_WARNING,
                  "this machine has %d ranks for %d cards, and each rank uses one: start as many "
                  "ranks as there are cards",
                  ranks->on_cards, count);
    return (int)divide_up(ranks->on_cards - own, count);
}

static void find_budgets(struct devices *devices, int64_t asked, int visible, int sharers)
{
    struct quench_error *unavailable = &devices->unavailable;
    devices->vram_budget = INT64_MAX;
    for (int i = 0; i < devices->count; i++) {
        int card = devices->cards[i];
        int64_t free_bytes = ASSUMED_CARD_BYTES;
        if (visible && card >= visible)
            error_set(unavailable, QUENCH_BAD_INPUT,
                      "there is no %s:%d, since the last card is %s:%d", devices->backend->name,
                      card, devices->backend->name, visible - 1);
        else if (visible)
            free_bytes = free_bytes_of(devices->backend, card, unavailable);
        devices->budgets[i] = asked ? asked : free_bytes / sharers;
        devices->vram_budget = min64(devices->vram_budget, devices->budgets[i]);
    }
}

static void name_devices(struct devices *devices)
{
    for (int i = 0; i < devices->count; i++) {
        size_t length = strlen(devices->name), left = sizeof devices->name - length;
        const char *comma = i ? "," : "", *kind = devices->backend->name;
        if (devices->backend->uses_ram)
            snprintf(devices->name + length, left, "%s%s", comma, kind);
        else
            snprintf(devices->name + length, left, "%s%s:%d", comma, kind, devices->cards[i]);
    }
}

enum quench_status devices_choose(const struct quench_resources *resources, struct devices *devices,
                                  struct notes *notes, struct quench_error *error)
{
    const char *list = resources->device;
    *devices = (struct devices){0};
    if (!list || !list[0] || strcmp(list, "auto") == 0)
        take_usable_cards(devices, notes);
    else
        TRY(parse(list, devices, error));
    bool on_cards = !devices->backend->uses_ram;
    int visible = on_cards ? count_visible(devices->backend, &devices->unavailable) : 0;
    if (on_cards && devices->cards[0] == UNNUMBERED)
        devices->count = (int)max64(visible, 1);
    for (int i = devices->count - 1; i >= 0 && devices->cards[0] == UNNUMBERED; i--)
        devices->cards[i] = i;
    int sharers = ranks_here()->size > 1 ? keep_own_device(devices, notes) : 1;
    if (on_cards)
        find_budgets(devices, resources->max_vram, visible, sharers);
    name_devices(devices);
    if (devices->unavailable.status != QUENCH_OK)
        notes_add(notes, QUENCH_WARNING,
                  "%s; the figures are estimates for cards of %s, and a run needs another --device",
                  devices->unavailable.message, quench_format_size(devices->vram_budget).text);
    return QUENCH_OK;
}

enum quench_status devices_check(const struct devices *devices, struct quench_error *error)
{
    const struct quench_error *unavailable = &devices->unavailable;
    if (unavailable->status == QUENCH_OK)
        return QUENCH_OK;
    enum quench_status status =
        unavailable->status == QUENCH_STOPPED ? QUENCH_STOPPED : QUENCH_BAD_INPUT;
    return FAIL(error, status, "cannot run on %s: %s%s", devices->name, unavailable->message,
                strstr(unavailable->message, "--device") ? ""
                                                         : "; use --device cpu or other cards");
}

const char *devices_variant(const struct devices *devices)
{
    struct cpu_description cpu;
    struct quench_error ignored;
    if (!devices->backend->uses_ram)
        return known[devices->cards[0]].name;
    return cpu_describe(&cpu, &ignored) == QUENCH_OK ? cpu.variant : "";
}
