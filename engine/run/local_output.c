#include "engine/run/local_output.h"

#include "engine/base/memory.h"

/* It has no header: only the modules' data is handed in. */
static enum quench_status open_adapter(struct mirror *mirror, struct quench_error *error)
{
    const struct blueprint *blueprint = mirror->output.blueprint;
    int count = blueprint->model->info.module_count;
    int64_t *starts = mirror->emitted.starts = NEW(int64_t, count + 1);
    if (!starts)
        return FAIL_MEMORY(error);
    for (int i = 0; i < count; i++) {
        starts[i + 1] = starts[i];
        for (enum emitted_part part = 0; emitted_covers(blueprint, i) && part < EMITTED_PARTS;
             part++)
            starts[i + 1] += emitted_part_bytes(blueprint, i, part);
    }
    return file_open(&mirror->emitted.file, mirror->folder, FILE_SCRATCH, error);
}

enum quench_status mirror_open(struct mirror *mirror, const struct container *container,
                               const struct blueprint *blueprint, const char *folder,
                               struct quench_error *error)
{
    struct output *output = &mirror->output;
    *mirror = (struct mirror){{.container = container, .blueprint = blueprint}, .folder = folder};
    TRY(container->lay_out(blueprint, &output->layout, error));
    output->files = NEW(struct file, output->layout.file_count);
    if (!output->files)
        return FAIL_MEMORY(error);
    return blueprint->adapter_rank ? open_adapter(mirror, error) : QUENCH_OK;
}

void mirror_close(struct mirror *mirror)
{
    for (int i = 0; i < MIRROR_SLOTS; i++)
        file_close(&mirror->slots[i].file);
    free(mirror->output.files); /* copies of the slots' */
    mirror->output.files = NULL;
    emitted_close(&mirror->emitted);
    output_close(&mirror->output);
}

/* The module's own, or else the one that has lain unused the longest. */
static struct mirror_slot *find_slot(struct mirror *mirror, int module, bool *found)
{
    struct mirror_slot *oldest = mirror->slots;
    for (struct mirror_slot *slot = mirror->slots; slot < mirror->slots + MIRROR_SLOTS; slot++) {
        *found = slot->used_at && slot->module == module;
        if (*found)
            return slot;
        oldest = slot->used_at < oldest->used_at ? slot : oldest;
    }
    return oldest;
}

enum quench_status mirror_reach(struct mirror *mirror, int module, bool *blank,
                                struct quench_error *error)
{
    const struct layout *layout = &mirror->output.layout;
    int file = layout->modules[module].file;
    bool found;
    struct mirror_slot *slot = find_slot(mirror, module, &found);
    *blank = !found;
    if (!found) {
        file_close(&slot->file);
        TRY(file_open(&slot->file, mirror->folder, FILE_SCRATCH, error));
        TRY(file_resize(&slot->file, layout->files[file].bytes, error));
    }
    slot->module = module;
    slot->used_at = ++mirror->clock;
    mirror->output.files[file] = slot->file;
    return QUENCH_OK;
}
