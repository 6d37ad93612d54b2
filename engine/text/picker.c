#include "engine/text/picker.h"

#include <string.h>

#include "engine/base/hash.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"

bool picker_open(struct picker *picker, const struct sample_request *request, int source_count)
{
    *picker = (struct picker){
        .count = request->count, .length = request->length, .random = request->seed};
    picker->share = picker->shares = NEW(struct share, source_count);
    /* Room that is never written costs nothing, whereas growing could hold two copies. */
    int64_t slots = min64(request->count + 1, 256 * MIB / request->length);
    return picker->shares && RESERVE(picker->ids, picker->id_capacity, slots * request->length + 1);
}

void picker_free(struct picker *picker, int source_count)
{
    for (int i = 0; picker->shares && i < source_count; i++)
        free(picker->shares[i].slots);
    free(picker->shares);
    free(picker->ids);
    free(picker->windows);
}

static int32_t *slot_at(const struct picker *picker, int64_t index)
{
    return picker->ids + index * picker->length;
}

static void append(struct picker *picker, int32_t id)
{
    int64_t at = picker->kept * picker->length + picker->filling.length++;
    if (RESERVE(picker->ids, picker->id_capacity, at + 1))
        picker->ids[at] = id;
    else
        picker->failed = true;
}

void picker_add(struct picker *picker, const struct start_tokens *start, int32_t id)
{
    /* Text that went through a chat template has its start tokens already. */
    while (picker->filling.length < start->count && start->ids[picker->filling.length] != id)
        append(picker, start->ids[picker->filling.length]);
    if (picker->filling.length < picker->length)
        append(picker, id);
    else
        picker->filling.cut = true;
}

/* The largest earlier share, if it is larger than the present one would be with one more. */
static struct share *donor(const struct picker *picker)
{
    struct share *largest = picker->share;
    for (struct share *share = picker->shares; share < picker->share; share++)
        largest = share->kept >= largest->kept ? share : largest;
    return largest->kept > picker->share->kept + 1 ? largest : NULL;
}

bool picker_has_room(const struct picker *picker)
{
    return picker->kept < picker->count || donor(picker);
}

/* Dropping one at random leaves a uniform choice uniform. */
static int32_t give_up_slot(struct picker *picker, struct share *share)
{
    int64_t index = share->in_order
                        ? share->kept - 1
                        : (int64_t)(random_next(&picker->random) % (uint64_t)share->kept);
    int32_t slot = share->slots[index];
    share->slots[index] = share->slots[--share->kept];
    return slot;
}

/* A reservoir: window n takes the place of a kept one with probability kept / n. Else -1. */
static int64_t draw_slot(const struct share *share, uint64_t *random)
{
    int64_t index = (int64_t)(random_next(random) % (uint64_t)(share->seen + 1));
    return index < share->kept && !share->in_order ? share->slots[index] : -1;
}

bool picker_wants_next(struct picker *picker)
{
    uint64_t random = picker->random;
    if (picker_has_room(picker) || draw_slot(picker->share, &random) >= 0)
        return true;
    picker->random = random;
    picker->share->seen++;
    return false;
}

void picker_offer(struct picker *picker)
{
    struct share *share = picker->share;
    picker->failed |= !RESERVE(picker->windows, picker->window_capacity, picker->kept + 1) ||
                      !RESERVE(share->slots, share->capacity, share->kept + 1);
    const int32_t *filled = slot_at(picker, picker->kept);
    int64_t slot = -1;
    if (!picker->failed && picker_has_room(picker)) {
        slot = picker->kept < picker->count ? picker->kept++ : give_up_slot(picker, donor(picker));
        share->slots[share->kept++] = (int32_t)slot;
    } else if (!picker->failed) {
        slot = draw_slot(share, &picker->random);
    }
    if (slot >= 0) {
        memmove(slot_at(picker, slot), filled, (size_t)picker->filling.length * sizeof *filled);
        picker->windows[slot] = picker->filling;
    }
    share->seen++;
    picker->filling = (struct window){0};
}

bool picker_pack(struct picker *picker, struct samples *samples)
{
    samples->starts = NEW(int64_t, picker->kept + 1);
    if (!samples->starts)
        return false;
    int64_t total = 0;
    for (int64_t i = 0; i < picker->kept; i++) {
        int64_t length = picker->windows[i].length, bytes = length * (int64_t)sizeof *picker->ids;
        memmove(picker->ids + total, slot_at(picker, i), (size_t)bytes);
        samples->fingerprint = hash_bytes(samples->fingerprint, picker->ids + total, bytes);
        samples->longest = max64(samples->longest, length);
        samples->starts[i + 1] = total += length;
    }
    samples->count = picker->kept;
    int32_t *smaller = realloc(picker->ids, (size_t)max64(total, 1) * sizeof *picker->ids);
    samples->ids = smaller ? smaller : picker->ids;
    picker->ids = NULL;
    return true;
}
