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

void card_upload(struct card *card, struct buffer to, const void *host, int64_t bytes)
{
    for (int64_t at = 0; at < bytes; at += SLOT_BYTES) {
        int index = card->next_slot;
        const struct slot *slot = &card->slots[index];
        CUdeviceptr card_side = card->slot_memory + (CUdeviceptr)index * SLOT_BYTES;
        size_t size = (size_t)min64(SLOT_BYTES, bytes - at);
        card->next_slot = (index + 1) % SLOTS;
        if (!CALL(card, cuEventSynchronize, slot->vacated))
            return;
        memcpy(pinned_side(card, index), (const char *)host + at, size);
        CALL(card, cuMemcpyHtoDAsync, card_side, pinned_side(card, index), size, card->copy_stream);
        CALL(card, cuEventRecord, slot->arrived, card->copy_stream);
        CALL(card, cuStreamWaitEvent, card->stream, slot->arrived, 0);
        CALL(card, cuMemcpyDtoDAsync, buffer_at(to, at).address, card_side, size, card->stream);
        CALL(card, cuEventRecord, slot->vacated, card->stream);
    }
}

/* The work stream is past every earlier upload, so all slots are free. Later pieces cross while the
 * host copies the first. */
void card_download(struct card *card, void *host, struct buffer from, int64_t bytes)
{
    int64_t pieces = divide_up(bytes, SLOT_BYTES);
    for (int64_t done = 0, asked = 0; done < pieces; done++) {
        for (; asked < min64(done + SLOTS, pieces); asked++) {
            int64_t at = asked * SLOT_BYTES;
            CALL(card, cuMemcpyDtoHAsync, pinned_side(card, asked % SLOTS),
                 buffer_at(from, at).address, (size_t)min64(SLOT_BYTES, bytes - at), card->stream);
            CALL(card, cuEventRecord, card->slots[asked % SLOTS].vacated, card->stream);
        }
        if (!CALL(card, cuEventSynchronize, card->slots[done % SLOTS].vacated)) {
            memset(host, 0, (size_t)bytes);
            return;
        }
        memcpy((char *)host + done * SLOT_BYTES, pinned_side(card, done % SLOTS),
               (size_t)min64(SLOT_BYTES, bytes - done * SLOT_BYTES));
    }
}

void card_clear(struct card *card, struct buffer buffer, int64_t bytes)
{
    if (bytes > 0)
        CALL(card, cuMemsetD8Async, buffer.address, 0, (size_t)bytes, card->stream);
}
