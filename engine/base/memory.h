/* Host allocation. Every function returns NULL or false when memory runs out; free with free(). */
#ifndef QUENCH_BASE_MEMORY_H
#define QUENCH_BASE_MEMORY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* Zeroed, and not NULL merely because count is 0. */
void *memory_new(int64_t count, size_t size);
#define NEW(type, count) ((type *)memory_new(count, sizeof(type)))

/* Makes room for `needed` items in the array whose pointer is at `items`. New room is not zeroed.
 */
bool memory_reserve(void *items, int64_t *capacity, int64_t needed, size_t size);
#define RESERVE(items, capacity, needed)                                                           \
    memory_reserve(&(items), &(capacity), needed, sizeof *(items))

/* Frees all but the first `bytes`, which may move. Spare capacity is resident if it was used
 * before. */
void *memory_shrink(void *block, int64_t bytes);

/* Hands freed heap pages back to the system, so that one phase's peak does not add to the next. */
void memory_trim(void);

#endif
