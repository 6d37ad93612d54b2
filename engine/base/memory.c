#include "engine/base/memory.h"

#include <malloc.h>
#include <string.h>

#include "engine/base/numbers.h"

void *memory_new(int64_t count, size_t size)
{
    return count < 0 ? NULL : calloc((size_t)max64(count, 1), size);
}

bool memory_reserve(void *items, int64_t *capacity, int64_t needed, size_t size)
{
    if (needed <= *capacity)
        return true;
    int64_t larger = max64(max64(needed, 16), *capacity + *capacity / 2);
    void *array;
    memcpy(&array, items, sizeof array);
    array = reallocarray(array, (size_t)larger, size);
    if (!array)
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = larger;
    return true;
}

void *memory_shrink(void *block, int64_t bytes)
{
    void *smaller = block && bytes > 0 ? realloc(block, (size_t)bytes) : NULL;
    return smaller ? smaller : block;
}

void memory_trim(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
