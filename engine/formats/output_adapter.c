#include "engine/formats/output_adapter.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/adapter.h"

enum { LENGTH_BYTES = 8, FILE_BYTES_PER_TENSOR = 200, RAM_BYTES_PER_TENSOR = 1500 };

static const char *const SUFFIXES[OUTPUT_ADAPTER_PARTS] = {".lora_A.weight", ".lora_B.weight",
                                                           ".lora_magnitude_vector"};

bool output_adapter_covers(const struct qconfig *qconfig, int module)
{
    const struct quench_module *about = &qconfig->model->modules[module].about;
    return qconfig->adapter_rank && qconfig_scheme(qconfig, module) && !about->extra &&
           about->expert < 0 && !quench_role_is_table(about->role) &&
           about->role != QUENCH_ROLE_ROUTER;
}

int64_t output_adapter_part_bytes(const struct qconfig *qconfig, int module,
                                  enum output_adapter_part part)
{
    const struct quench_module *about = &qconfig->model->modules[module].about;
    const int64_t counts[OUTPUT_ADAPTER_PARTS] = {qconfig->adapter_rank * about->columns,
                                                  about->rows * qconfig->adapter_rank,
                                                  qconfig->adapter_dora ? about->rows : 0};
    return counts[part] * (int64_t)sizeof(float);
}

struct layout_totals output_adapter_measure(const struct qconfig *qconfig, struct notes *notes)
{
    struct layout_totals totals = {0};
    int count = qconfig->model->info.module_count, left_out = 0;
    if (qconfig->adapter_dora && !qconfig->adapter_rank)
        notes_add(notes, QUENCH_REFUSAL,
                  "--dora is the kind of adapter to write, so it needs --emit-adapter RANK; "
                  "--adapter merges a DoRA without it");
    if (!qconfig->adapter_rank)
        return totals;
    for (int i = 0; i < count; i++) {
        left_out += qconfig_scheme(qconfig, i) && !output_adapter_covers(qconfig, i);
        for (enum output_adapter_part part = 0;
             output_adapter_covers(qconfig, i) && part < OUTPUT_ADAPTER_PARTS; part++) {
            totals.tensor_count += output_adapter_part_bytes(qconfig, i, part) > 0;
            totals.tensor_bytes += output_adapter_part_bytes(qconfig, i, part);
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
static json_t *make_config(const struct qconfig *qconfig)
{
    json_t *targets = json_array();
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        if (output_adapter_covers(qconfig, i) &&
            json_array_append_new(targets, json_string(qconfig->model->modules[i].about.name))) {
            json_decref(targets);
            return NULL;
        }
    }
    return json_pack("{ss ss sI sI sf ss sb sb sb sb so}", "peft_type", "LORA", "task_type",
                     "CAUSAL_LM", "r", (json_int_t)qconfig->adapter_rank, "lora_alpha",
                     (json_int_t)qconfig->adapter_rank, "lora_dropout", 0.0, "bias", "none",
                     "use_dora", qconfig->adapter_dora, "use_rslora", false, "fan_in_fan_out",
                     false, "init_lora_weights", true, "target_modules", targets);
}

/* Moves *offset past the tensor. False when memory runs out. */
static bool add_entry(json_t *header, const struct qconfig *qconfig, int module,
                      enum output_adapter_part part, int64_t *offset)
{
    const struct quench_module *about = &qconfig->model->modules[module].about;
    json_int_t rows = about->rows, columns = about->columns, rank = qconfig->adapter_rank;
    json_int_t start = *offset, end = *offset += output_adapter_part_bytes(qconfig, module, part);
    if (start == end)
        return true;
    json_t *shape = part == OUTPUT_ADAPTER_A   ? json_pack("[II]", rank, columns)
                    : part == OUTPUT_ADAPTER_B ? json_pack("[II]", rows, rank)
                                               : json_pack("[I]", rows);
    char *name = string_format(ADAPTER_PREFIX "%s%s", about->name, SUFFIXES[part]);
    int failed = json_object_set_new(
        header, name,
        json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", start, end));
    free(name);
    return !failed;
}

/* Fills in the starts, counted from the end of the header. NULL when memory runs out. */
static char *make_header(const struct qconfig *qconfig, int64_t *starts)
{
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    bool made = header != NULL;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        starts[i + 1] = starts[i];
        for (enum output_adapter_part part = 0;
             output_adapter_covers(qconfig, i) && part < OUTPUT_ADAPTER_PARTS; part++)
            made = made && add_entry(header, qconfig, i, part, &starts[i + 1]);
    }
    char *text = made ? json_dumps(header, JSON_COMPACT) : NULL;
    char *padded =
        text ? string_format("%s%*s", text, (int)(-strlen(text) % LENGTH_BYTES), "") : NULL;
    json_decref(header);
    free(text);
    return padded;
}

static enum quench_status write_header(struct output_adapter *adapter, int module_count,
                                       const char *header, struct quench_error *error)
{
    int64_t length = (int64_t)strlen(header);
    for (int i = 0; i <= module_count; i++)
        adapter->starts[i] += LENGTH_BYTES + length;
    TRY(file_resize(&adapter->file, adapter->starts[module_count], error));
    TRY(file_write(&adapter->file, 0, &length, LENGTH_BYTES, error));
    return file_write(&adapter->file, LENGTH_BYTES, header, length, error);
}

static enum quench_status open_in(struct output_adapter *adapter, const struct qconfig *qconfig,
                                  const char *folder, struct quench_error *error)
{
    TRY(path_make_folders(folder, error));
    char *weights = string_format("%s/" ADAPTER_WEIGHTS, folder),
         *path = string_format("%s/" ADAPTER_CONFIG, folder);
    char *header = make_header(qconfig, adapter->starts);
    json_t *config = make_config(qconfig);
    enum quench_status status = weights && path && header && config
                                    ? file_open(&adapter->file, weights, FILE_UPDATE, error)
                                    : FAIL_MEMORY(error);
    if (status == QUENCH_OK)
        status = write_header(adapter, qconfig->model->info.module_count, header, error);
    if (status == QUENCH_OK)
        status = json_file_save(path, config, error);
    json_decref(config);
    free(header);
    free(path);
    free(weights);
    return status;
}

enum quench_status output_adapter_open(struct output_adapter *adapter, const struct output *output,
                                       struct quench_error *error)
{
    const struct qconfig *qconfig = output->qconfig;
    if (!qconfig->adapter_rank)
        return QUENCH_OK;
    adapter->starts = NEW(int64_t, qconfig->model->info.module_count + 1);
    char *folder =
        output->container->bare_files
            ? string_format("%s/%s." OUTPUT_ADAPTER_FOLDER, output->folder, qconfig->file_name)
            : string_format("%s/" OUTPUT_ADAPTER_FOLDER, output->folder);
    enum quench_status status =
        adapter->starts && folder ? open_in(adapter, qconfig, folder, error) : FAIL_MEMORY(error);
    free(folder);
    return status;
}

void output_adapter_close(struct output_adapter *adapter)
{
    file_close(&adapter->file);
    free(adapter->starts);
}

struct piece output_adapter_piece(const struct output_adapter *adapter, int module)
{
    const int64_t *starts = adapter->starts;
    return starts ? (struct piece){starts[module], starts[module + 1] - starts[module]}
                  : (struct piece){0};
}
