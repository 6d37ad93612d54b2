#include <assert.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "kernels/kernels.h"

static const struct backend *backends[8] = {&cpu_backend, &cuda_backend};

const struct backend *backend_find(const char *name)
{
    for (int i = 0; i < COUNT_OF(backends) && backends[i]; i++)
        if (strcmp(backends[i]->name, name) == 0)
            return backends[i];
    return NULL;
}

void backend_register(const struct backend *backend)
{
    int slot = 0;
    while (backends[slot] && strcmp(backends[slot]->name, backend->name) != 0) {
        slot++;
        assert(slot < COUNT_OF(backends));
    }
    backends[slot] = backend;
}

void device_factor_batch(struct device *device, const struct factor_op *ops, int count)
{
    if (device->factor_batch)
        device->factor_batch(device, ops, count);
    else
        for (int i = 0; i < count; i++)
            device->factor(device, &ops[i]);
}

void device_quantize_batch(struct device *device, const struct quantize_op *ops, int count)
{
    if (device->quantize_batch)
        device->quantize_batch(device, ops, count);
    else
        for (int i = 0; i < count; i++)
            device->quantize(device, &ops[i]);
}
