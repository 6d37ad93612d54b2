#include "engine/run/local_output.h"

#include "engine/base/memory.h"

/* It has no header: only the modules' data is sent to rank 0. */
static enum quench_status open_adapter(struct local_output *local, struct quench_error *error)
{
    const struct qconfig *qconfig = local->output.qconfig;
    int count = qconfig->model->info.module_count;
    int64_t *starts = local->adapter.starts = NEW(int64_t, count + 1);
    if (!starts)
        return FAIL_MEMORY(error);
    for (int i = 0; i < count; i++) {
        starts[i + 1] = starts[i];
        for (enum output_adapter_part part = 0;
             output_adapter_covers(qconfig, i) && part < OUTPUT_ADAPTER_PARTS; part++)
            starts[i + 1] += output_adapter_part_bytes(qconfig, i, part);
    }
    return file_open(&local->adapter.file, local->folder, FILE_SCRATCH, error);
}

enum quench_status local_output_open(struct local_output *local, const struct container *container,
                                     const struct qconfig *qconfig, const char *folder,
                                     struct quench_error *error)
{
    struct output *output = &local->output;
    *local = (struct local_output){{.container = container, .qconfig = qconfig}, .folder = folder};
    TRY(container->lay_out(qconfig, &output->layout, error));
    output->files = NEW(struct file, output->layout.file_count);
    if (!output->files)
        return FAIL_MEMORY(error);
    return qconfig->adapter_rank ? open_adapter(local, error) : QUENCH_OK;
}

void local_output_close(struct local_output *local)
{
    for (int i = 0; i < LOCAL_OUTPUT_SLOTS; i++)
        file_close(&local->slots[i].file);
    free(local->output.files); /* copies of the slots' */
    local->output.files = NULL;
    output_adapter_close(&local->adapter);
    output_close(&local->output);
}

/* The module's own, or else the one that has lain unused the longest. */
static struct local_output_slot *find_slot(struct local_output *local, int module, bool *found)
{
    struct local_output_slot *oldest = local->slots;
    for (struct local_output_slot *slot = local->slots; slot < local->slots + LOCAL_OUTPUT_SLOTS;
         slot++) {
        *found = slot->used_at && slot->module == module;
        if (*found)
            return slot;
        oldest = slot->used_at < oldest->used_at ? slot : oldest;
    }
    return oldest;
}

enum quench_status local_output_access(struct local_output *local, int module, bool *blank,
                                       struct quench_error *error)
{
    const struct layout *layout = &local->output.layout;
    int file = layout->modules[module].file;
    bool found;
    struct local_output_slot *slot = find_slot(local, module, &found);
    *blank = !found;
    if (!found) {
        file_close(&slot->file);
        TRY(file_open(&slot->file, local->folder, FILE_SCRATCH, error));
        TRY(file_resize(&slot->file, layout->files[file].bytes, error));
    }
    slot->module = module;
    slot->used_at = ++local->clock;
    local->output.files[file] = slot->file;
    return QUENCH_OK;
}
