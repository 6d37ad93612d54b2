/*
 * Copies go through a ring of pinned slots. An upload crosses to the card's side of its slot on the
 * copy stream, while earlier work still runs, and only its last short step waits its turn. So it
 * never overtakes an operation that reads what it replaces.
 */
#include <string.h>

#include "kernels/cuda/card.h"

static char *pinned_side(const struct card *card, int64_t slot)
{
    return (char *)card->pinned + slot * SLOT_BYTES;
}

/* Waits until the slot is free, and hands over what it has fetched: zeros, after a failure. */
static void vacate(struct card *card, int index)
{
    struct slot *slot = &card->slots[index];
    bool sound = CALL(card, cuEventSynchronize, slot->vacated);
    if (slot->host && sound)
        memcpy(slot->host, pinned_side(card, index), slot->bytes);
    else if (slot->host)
        memset(slot->host, 0, slot->bytes);
    slot->host = NULL;
}

static int take_slot(struct card *card)
{
    int index = card->next_slot;
    card->next_slot = (index + 1) % SLOTS;
    vacate(card, index);
    return index;
}

void card_upload(struct card *card, struct buffer to, const void *host, int64_t bytes)
{
    for (int64_t at = 0; at < bytes; at += SLOT_BYTES) {
        int index = take_slot(card);
        const struct slot *slot = &card->slots[index];
        CUdeviceptr card_side = card->slot_memory + (CUdeviceptr)index * SLOT_BYTES;
        size_t size = (size_t)min64(SLOT_BYTES, bytes - at);
        if (!card_works(card))
            return;
        memcpy(pinned_side(card, index), (const char *)host + at, size);
        CALL(card, cuMemcpyHtoDAsync, card_side, pinned_side(card, index), size, card->copy_stream);
        CALL(card, cuEventRecord, slot->arrived, card->copy_stream);
        CALL(card, cuStreamWaitEvent, card->stream, slot->arrived, 0);
        CALL(card, cuMemcpyDtoDAsync, buffer_at(to, at).address, card_side, size, card->stream);
        CALL(card, cuEventRecord, slot->vacated, card->stream);
    }
}

/* Later pieces cross while the host copies the first. */
void card_fetch(struct card *card, void *host, struct buffer from, int64_t bytes)
{
    for (int64_t at = 0; at < bytes; at += SLOT_BYTES) {
        int index = take_slot(card);
        struct slot *slot = &card->slots[index];
        slot->host = (char *)host + at;
        slot->bytes = (size_t)min64(SLOT_BYTES, bytes - at);
        CALL(card, cuMemcpyDtoHAsync, pinned_side(card, index), buffer_at(from, at).address,
             slot->bytes, card->stream);
        CALL(card, cuEventRecord, slot->vacated, card->stream);
    }
}

void card_settle(struct card *card)
{
    for (int i = card->next_slot; i < card->next_slot + SLOTS; i++)
        if (card->slots[i % SLOTS].host)
            vacate(card, i % SLOTS);
}

void card_download(struct card *card, void *host, struct buffer from, int64_t bytes)
{
    card_fetch(card, host, from, bytes);
    card_settle(card);
}

void card_clear(struct card *card, struct buffer buffer, int64_t bytes)
{
    if (bytes > 0)
        CALL(card, cuMemsetD8Async, buffer.address, 0, (size_t)bytes, card->stream);
}
