#include "engine/formats/output_adapter.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"

enum { LENGTH_BYTES = 8, FILE_BYTES_PER_TENSOR = 200, RAM_BYTES_PER_TENSOR = 1500 };

static const char *const SUFFIXES[EMITTED_PARTS] = {".lora_A.weight", ".lora_B.weight",
                                                    ".lora_magnitude_vector"};

bool emitted_covers(const struct blueprint *blueprint, int module)
{
    const struct quench_module *about = &blueprint->model->modules[module].about;
    return blueprint->adapter_rank && blueprint_scheme(blueprint, module) && !about->extra &&
           about->expert < 0 && !quench_role_is_table(about->role) &&
           about->role != QUENCH_ROLE_ROUTER;
}

int64_t emitted_part_bytes(const struct blueprint *blueprint, int module, enum emitted_part part)
{
    const struct quench_module *about = &blueprint->model->modules[module].about;
    const int64_t counts[EMITTED_PARTS] = {blueprint->adapter_rank * about->columns,
                                           about->rows * blueprint->adapter_rank,
                                           blueprint->adapter_dora ? about->rows : 0};
    return counts[part] * (int64_t)sizeof(float);
}

struct layout_totals emitted_measure(const struct blueprint *blueprint, struct notes *notes)
{
    struct layout_totals totals = {0};
    int count = blueprint->model->info.module_count, left_out = 0;
    if (blueprint->adapter_dora && !blueprint->adapter_rank)
        notes_add(notes, QUENCH_REFUSAL,
                  "--dora is the kind of adapter to write, so it needs --emit-adapter RANK; "
                  "--adapter merges a DoRA without it");
    if (!blueprint->adapter_rank)
        return totals;
    for (int i = 0; i < count; i++) {
        left_out += blueprint_scheme(blueprint, i) && !emitted_covers(blueprint, i);
        for (enum emitted_part part = 0; emitted_covers(blueprint, i) && part < EMITTED_PARTS;
             part++) {
            totals.tensor_count += emitted_part_bytes(blueprint, i, part) > 0;
            totals.tensor_bytes += emitted_part_bytes(blueprint, i, part);
        }
    }
    if (!totals.tensor_count)
        notes_add(notes, QUENCH_REFUSAL,
                  "--emit-adapter has nothing to correct, since no Linear layer outside the routed "
                  "experts is quantized: quantize one, or leave the option out");
    else if (left_out)
        notes_add(notes, QUENCH_NOTE,
                  "the adapter leaves out %d quantized modules: routed experts, embeddings and "
                  "parts outside the decoder",
                  left_out);
    totals.other_bytes = totals.tensor_count * FILE_BYTES_PER_TENSOR;
    totals.table_bytes =
        totals.tensor_count * RAM_BYTES_PER_TENSOR + (count + 1) * (int64_t)sizeof(int64_t);
    return totals;
}

/* alpha = r makes PEFT's scale one, and any other initialisation would run again on loading. */
static json_t *make_config(const struct blueprint *blueprint)
{
    json_t *targets = json_array();
    for (int i = 0; i < blueprint->model->info.module_count; i++) {
        if (emitted_covers(blueprint, i) &&
            json_array_append_new(targets, json_string(blueprint->model->modules[i].about.name))) {
            json_decref(targets);
            return NULL;
        }
    }
    return json_pack("{ss ss sI sI sf ss sb sb sb sb so}", "peft_type", "LORA", "task_type",
                     "CAUSAL_LM", "r", (json_int_t)blueprint->adapter_rank, "lora_alpha",
                     (json_int_t)blueprint->adapter_rank, "lora_dropout", 0.0, "bias", "none",
                     "use_dora", blueprint->adapter_dora, "use_rslora", false, "fan_in_fan_out",
                     false, "init_lora_weights", true, "target_modules", targets);
}

/* Moves *offset past the tensor. False when memory runs out. */
static bool add_entry(json_t *header, const struct blueprint *blueprint, int module,
                      enum emitted_part part, int64_t *offset)
{
    const struct quench_module *about = &blueprint->model->modules[module].about;
    json_int_t rows = about->rows, columns = about->columns, rank = blueprint->adapter_rank;
    json_int_t start = *offset, end = *offset += emitted_part_bytes(blueprint, module, part);
    if (start == end)
        return true;
    json_t *shape = part == EMITTED_A   ? json_pack("[II]", rank, columns)
                    : part == EMITTED_B ? json_pack("[II]", rows, rank)
                                        : json_pack("[I]", rows);
    char *name = string_format(ADAPTER_PREFIX "%s%s", about->name, SUFFIXES[part]);
    int failed = json_object_set_new(
        header, name,
        json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", start, end));
    free(name);
    return !failed;
}

/* Fills in the starts, counted from the end of the header. NULL when memory runs out. */
static char *make_header(const struct blueprint *blueprint, int64_t *starts)
{
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    bool made = header != NULL;
    for (int i = 0; i < blueprint->model->info.module_count; i++) {
        starts[i + 1] = starts[i];
        for (enum emitted_part part = 0; emitted_covers(blueprint, i) && part < EMITTED_PARTS;
             part++)
            made = made && add_entry(header, blueprint, i, part, &starts[i + 1]);
    }
    char *text = made ? json_dumps(header, JSON_COMPACT) : NULL;
    char *padded =
        text ? string_format("%s%*s", text, (int)(-strlen(text) % LENGTH_BYTES), "") : NULL;
    json_decref(header);
    free(text);
    return padded;
}

static enum quench_status write_header(struct emitted *emitted, int module_count,
                                       const char *header, struct quench_error *error)
{
    int64_t length = (int64_t)strlen(header);
    for (int i = 0; i <= module_count; i++)
        emitted->starts[i] += LENGTH_BYTES + length;
    TRY(file_resize(&emitted->file, emitted->starts[module_count], error));
    TRY(file_write(&emitted->file, 0, &length, LENGTH_BYTES, error));
    return file_write(&emitted->file, LENGTH_BYTES, header, length, error);
}

static enum quench_status open_in(struct emitted *emitted, const struct blueprint *blueprint,
                                  const char *folder, struct quench_error *error)
{
    TRY(path_make_folders(folder, error));
    char *weights = string_format("%s/" ADAPTER_WEIGHTS, folder),
         *path = string_format("%s/" ADAPTER_CONFIG, folder);
    char *header = make_header(blueprint, emitted->starts);
    json_t *config = make_config(blueprint);
    enum quench_status status = weights && path && header && config
                                    ? file_open(&emitted->file, weights, FILE_UPDATE, error)
                                    : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = write_header(emitted, blueprint->model->info.module_count, header, error);
    if (status == QUENCH_OK)
        status = json_file_save(path, config, error);
    json_decref(config);
    free(header);
    free(path);
    free(weights);
    return status;
}

enum quench_status emitted_open(struct emitted *emitted, const struct output *output,
                                struct quench_error *error)
{
    const struct blueprint *blueprint = output->blueprint;
    if (!blueprint->adapter_rank)
        return QUENCH_OK;
    emitted->starts = NEW(int64_t, blueprint->model->info.module_count + 1);
    char *folder =
        output->container->bare_files
            ? string_format("%s/%s." EMITTED_FOLDER, output->folder, blueprint->file_name)
            : string_format("%s/" EMITTED_FOLDER, output->folder);
    enum quench_status status =
        emitted->starts && folder ? open_in(emitted, blueprint, folder, error) : FAIL_MEMORY(error);
    free(folder);
    return status;
}

void emitted_close(struct emitted *emitted)
{
    file_close(&emitted->file);
    free(emitted->starts);
}

struct piece emitted_piece(const struct emitted *emitted, int module)
{
    const int64_t *starts = emitted->starts;
    return starts ? (struct piece){starts[module], starts[module + 1] - starts[module]}
                  : (struct piece){0};
}
