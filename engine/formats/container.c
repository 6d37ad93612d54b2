#include "engine/formats/container.h"

#include <strings.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/awq/container.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/gguf/gguf.h"
#include "engine/formats/gptq/container.h"
#include "engine/formats/hf/dense.h"
#include "engine/formats/hqq/container.h"
#include "engine/formats/imatrix/container.h"
#include "engine/formats/mlc/container.h"
#include "engine/formats/mlx/container.h"
#include "engine/formats/parts.h"
#include "engine/formats/qqq/container.h"

static const struct container *const containers[] = {
    &compressed_tensors_container,
    &gptq_container,
    &gptq_v2_container,
    &awq_container,
    &qqq_container,
    &gguf_container,
    &dense_container,
    &hqq_container,
    &mlc_container,
    &mlx_container,
    &imatrix_container,
};

bool format_holds_model(const char *name)
{
    const struct container *container = container_find(name);
    return !container || !container->write_squares;
}

const struct container *container_at(int index)
{
    return index >= 0 && index < COUNT_OF(containers) ? containers[index] : NULL;
}

const struct container *container_find(const char *name)
{
    for (int i = 0; i < COUNT_OF(containers); i++)
        if (strcasecmp(containers[i]->name, name) == 0)
            return containers[i];
    return NULL;
}

bool output_taken(const struct container *container, const char *path)
{
    return container->bare_files ? parts_taken(path) : path_exists(path);
}

static enum quench_status open_file(struct output *output, int index, struct quench_error *error)
{
    const struct layout_file *planned = &output->layout.files[index];
    struct file *file = &output->files[index];
    char *path = string_format("%s/%s", output->folder, planned->name);
    enum quench_status status =
        path ? file_open(file, path, FILE_UPDATE, error) : FAIL_MEMORY(error);
    free(path);
    if (status != QUENCH_OK || file_size(file) == planned->bytes)
        return status;
    return file_resize(file, planned->bytes, error);
}

static enum quench_status prepare(struct output *output, const char *folder,
                                  struct quench_error *error)
{
    TRY(output->container->lay_out(output->qconfig, &output->layout, error));
    output->folder = string_copy(folder);
    output->files = NEW(struct file, output->layout.file_count);
    if (!output->folder || !output->files)
        return FAIL_MEMORY(error);
    TRY(path_make_folders(folder, error));
    for (int i = 0; i < output->layout.file_count; i++)
        TRY(open_file(output, i, error));
    return output->container->write_frame(output, error);
}

enum quench_status output_open(struct output *output, const struct container *container,
                               const struct qconfig *qconfig, const char *folder,
                               struct quench_error *error)
{
    *output = (struct output){.container = container, .qconfig = qconfig};
    enum quench_status status = prepare(output, folder, error);
    if (status != QUENCH_OK)
        output_close(output);
    return status;
}

static void layout_free(const struct container *container, struct layout *layout)
{
    for (int i = 0; i < layout->file_count; i++)
        free(layout->files[i].name);
    free(layout->files);
    free(layout->modules);
    if (layout->details)
        container->free_details(layout->details);
    *layout = (struct layout){0};
}

void output_close(struct output *output)
{
    for (int i = 0; output->files && i < output->layout.file_count; i++)
        file_close(&output->files[i]);
    free(output->files);
    free(output->folder);
    layout_free(output->container, &output->layout);
    *output = (struct output){0};
}

enum quench_status output_sync(const struct output *output, struct quench_error *error)
{
    for (int i = 0; i < output->layout.file_count; i++)
        TRY(file_sync(&output->files[i], error));
    return QUENCH_OK;
}
