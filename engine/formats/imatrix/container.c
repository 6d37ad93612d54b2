#include "engine/formats/imatrix/container.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/writer.h"
#include "engine/formats/imatrix.h"

enum form { FORM_GGUF, FORM_LEGACY, FORM_COUNT };

enum { FLOAT_BYTES = sizeof(float) };

static const char *const FORM_NAMES[] = {"gguf", "dat", NULL};

static enum quench_status parse_scheme(const struct quench_model *model, const char *text,
                                       struct scheme *scheme, struct quench_error *error)
{
    (void)model;
    for (int form = 0; form < FORM_COUNT; form++) {
        *scheme = (struct scheme){.grid.bits = 32, .code = form};
        snprintf(scheme->name, sizeof scheme->name, "%s", FORM_NAMES[form]);
        if (strcasecmp(text, scheme->name) == 0)
            return QUENCH_OK;
    }
    return FAIL_INPUT(error, "an importance matrix is written as gguf or dat, not as '%.60s'",
                      text);
}

static enum quench_status name_scheme(struct scheme *scheme, struct quench_error *error)
{
    (void)scheme;
    return FAIL_INPUT(error, "an importance matrix quantizes nothing: leave out --bits, "
                             "--group-size and --asym");
}

static enum quench_status accepts(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error)
{
    (void)scheme;
    const struct quench_module *about = &model->modules[module].about;
    if (gguf_module_stem(about) && !about->extra && !quench_role_is_table(about->role))
        return QUENCH_OK;
    return FAIL_INPUT(error, "%s has no inputs that calibration reaches: ignore it", about->name);
}

static enum quench_status accepts_all(const struct qconfig *qconfig, struct quench_error *error)
{
    if (qconfig->scheme_count > 1)
        return FAIL_INPUT(error, "an importance matrix has one form: use gguf or dat throughout");
    bool stacked[QUENCH_ROLE_COUNT] = {0};
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *about = &qconfig->model->modules[i].about;
        bool held = qconfig_scheme(qconfig, i) != NULL;
        if (about->expert == 0)
            stacked[about->role] = held;
        else if (about->expert > 0 && stacked[about->role] != held)
            return FAIL_INPUT(error,
                              "%s shares an entry with its layer's other experts: ignore all of "
                              "them or none",
                              about->name);
    }
    return QUENCH_OK;
}

/* A module that converters cut in two, or join to the next, has an entry under that name too. */
static const char *other_stem(const struct quench_model *model, int module)
{
    struct gguf_join join = gguf_join_of(model, module);
    return join.usual && join.first == module ? join.stem
                                              : gguf_second_stem(&model->modules[module].about);
}

static int64_t module_bytes(const struct quench_model *model, int module,
                            const struct scheme *scheme)
{
    int64_t columns = model->modules[module].about.columns;
    int entries = other_stem(model, module) ? 2 : 1;
    return scheme ? entries * (columns + (scheme->code == FORM_GGUF)) * FLOAT_BYTES : 0;
}

/* ---- The file, entry by entry ---- */

/* One walk over the entries measures, lays out, lists or frames them, as its members are set. */
struct walk {
    const struct qconfig *qconfig;
    struct placement *placements;
    const struct file *file;
    quench_tensor_visitor *visit;
    void *context;

    struct gguf_writer writer; /* its status serves the legacy form too */
    int64_t bytes;
    struct layout_totals totals;
};

static enum form form_of(const struct qconfig *qconfig)
{
    return qconfig->scheme_count ? (enum form)qconfig->schemes[0].code : FORM_GGUF;
}

static bool starts_entry(const struct qconfig *qconfig, int module)
{
    return qconfig_scheme(qconfig, module) && qconfig->model->modules[module].about.expert <= 0;
}

static void put_bytes(struct walk *walk, const void *bytes, int64_t count)
{
    if (walk->file && walk->writer.status == QUENCH_OK)
        walk->writer.status = file_write(walk->file, walk->bytes, bytes, count, walk->writer.error);
    walk->bytes += count;
}

static void put_i32(struct walk *walk, int64_t number)
{
    put_bytes(walk, &(int32_t){(int32_t)number}, sizeof(int32_t));
}

static void put_text(struct walk *walk, const char *text)
{
    put_i32(walk, (int64_t)strlen(text));
    put_bytes(walk, text, (int64_t)strlen(text));
}

/* Returns where its data lies: in the GGUF form, from the start of all data. */
static int64_t put_tensor(struct walk *walk, const char *name, const char *suffix, int64_t rows,
                          int64_t columns)
{
    struct gguf_tensor tensor = {.type = GGUF_F32,
                                 .rank = rows > 1 ? 2 : 1,
                                 .shape = {columns, rows, 1, 1},
                                 .bytes = rows * columns * FLOAT_BYTES};
    snprintf(tensor.name, sizeof tensor.name, "%.50s%s", name, suffix);
    walk->totals.tensor_count++;
    walk->totals.tensor_bytes += tensor.bytes;
    walk->totals.parameters += rows * columns;
    if (walk->visit)
        walk->visit(walk->context,
                    &(struct quench_tensor){tensor.name, "F32", 2, (int64_t[]){rows, columns},
                                            tensor.bytes});
    if (form_of(walk->qconfig) == FORM_GGUF)
        return gguf_put_tensor(&walk->writer, &tensor);
    put_text(walk, name);
    put_i32(walk, walk->qconfig->calibration.samples);
    put_i32(walk, rows * columns);
    walk->bytes += tensor.bytes;
    return walk->bytes - tensor.bytes;
}

/* Adds the pieces of the entry's first row: its sums, and but for the legacy form its tokens. */
static void put_entry(struct walk *walk, const struct quench_module *about, struct gguf_name name,
                      struct placement *first)
{
    int64_t rows = about->expert == NONE ? 1 : walk->qconfig->model->info.expert_count;
    bool legacy = form_of(walk->qconfig) == FORM_LEGACY;
    first->pieces[first->piece_count++] = (struct piece){
        put_tensor(walk, name.text, legacy ? "" : IMATRIX_SUMS, rows, about->columns),
        about->columns * FLOAT_BYTES};
    if (!legacy)
        first->pieces[first->piece_count++] =
            (struct piece){put_tensor(walk, name.text, IMATRIX_COUNTS, rows, 1), FLOAT_BYTES};
}

static void put_entries(struct walk *walk)
{
    const struct quench_model *model = walk->qconfig->model;
    struct placement next[QUENCH_ROLE_COUNT] = {0};
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *about = &model->modules[i].about;
        struct placement *placement = &next[about->role];
        if (starts_entry(walk->qconfig, i)) {
            const char *other = other_stem(model, i);
            *placement = (struct placement){0};
            put_entry(walk, about, imatrix_name(about), placement);
            if (other)
                put_entry(walk, about, gguf_name(about->layer, other, ".weight"), placement);
        }
        if (walk->placements && qconfig_scheme(walk->qconfig, i))
            walk->placements[i] = *placement;
        for (int piece = 0; piece < placement->piece_count; piece++)
            placement->pieces[piece].offset += placement->pieces[piece].bytes;
    }
}

static enum quench_status walk_legacy(struct walk *walk)
{
    const struct qconfig *qconfig = walk->qconfig;
    int entries = 0;
    for (int i = 0; i < qconfig->model->info.module_count; i++)
        if (starts_entry(qconfig, i))
            entries += other_stem(qconfig->model, i) ? 2 : 1;
    put_i32(walk, entries);
    put_entries(walk);
    put_i32(walk, qconfig->calibration.samples);
    put_text(walk, qconfig->calibration.name);
    return walk->writer.status;
}

static enum quench_status walk_gguf(struct walk *walk)
{
    const struct calibration_label *calibration = &walk->qconfig->calibration;
    struct gguf_writer *writer = &walk->writer;
    gguf_put_text(writer, "general.type", "imatrix");
    gguf_put_array(writer, "imatrix.datasets", KIND_STRING, 1);
    gguf_put_string(writer, calibration->name, (int64_t)strlen(calibration->name));
    gguf_put_u32(writer, "imatrix.chunk_count", calibration->samples);
    gguf_put_u32(writer, "imatrix.chunk_size", calibration->longest);
    put_entries(walk);
    int64_t start;
    TRY(gguf_writer_finish(writer, &start));
    walk->bytes = start + writer->data_bytes;
    for (int i = 0; walk->placements && i < walk->qconfig->model->info.module_count; i++)
        for (int piece = 0; piece < walk->placements[i].piece_count; piece++)
            walk->placements[i].pieces[piece].offset += start;
    return QUENCH_OK;
}

/* Only a walk with a file can fail. */
static enum quench_status walk_file(struct walk *walk, struct quench_error *error)
{
    gguf_writer_start(&walk->writer, walk->file, error);
    return form_of(walk->qconfig) == FORM_GGUF ? walk_gguf(walk) : walk_legacy(walk);
}

static struct layout_totals measure(const struct qconfig *qconfig)
{
    struct walk walk = {.qconfig = qconfig};
    walk_file(&walk, NULL);
    walk.totals.other_bytes = walk.bytes - walk.totals.tensor_bytes;
    walk.totals.table_bytes = qconfig->model->info.module_count * (int64_t)sizeof(struct placement);
    return walk.totals;
}

static enum quench_status lay_out(const struct qconfig *qconfig, struct layout *layout,
                                  struct quench_error *error)
{
    *layout = (struct layout){.files = NEW(struct layout_file, 1),
                              .modules = NEW(struct placement, qconfig->model->info.module_count)};
    if (!layout->files || !layout->modules)
        return FAIL_MEMORY(error);
    struct walk walk = {qconfig, .placements = layout->modules};
    TRY(walk_file(&walk, error));
    layout->file_count = 1;
    layout->files[0] = (struct layout_file){
        string_copy(qconfig->file_name ? qconfig->file_name : "imatrix"), walk.bytes};
    return layout->files[0].name ? QUENCH_OK : FAIL_MEMORY(error);
}

static void list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit, void *context)
{
    walk_file(&(struct walk){qconfig, .visit = visit, .context = context}, NULL);
}

static enum quench_status write_frame(const struct output *output, struct quench_error *error)
{
    return walk_file(&(struct walk){output->qconfig, .file = &output->files[0]}, error);
}

/* ---- Values ---- */

/* The legacy form holds means times the number of samples, and ones where there were no tokens. */
static enum quench_status write_means(const struct output *output, struct piece piece,
                                      const float *sums, int64_t tokens, struct quench_error *error)
{
    float means[1024];
    double samples = (double)output->qconfig->calibration.samples;
    for (int64_t done = 0, count = piece.bytes / FLOAT_BYTES; done < count;
         done += COUNT_OF(means)) {
        int64_t part = min64(COUNT_OF(means), count - done);
        for (int64_t i = 0; i < part; i++)
            means[i] = (float)(samples * (tokens ? sums[done + i] / (double)tokens : 1));
        TRY(file_write(&output->files[0], piece.offset + done * FLOAT_BYTES, means,
                       part * FLOAT_BYTES, error));
    }
    return QUENCH_OK;
}

static enum quench_status write_squares(const struct output *output, int module, const float *sums,
                                        int64_t tokens, struct quench_error *error)
{
    const struct placement *placement = &output->layout.modules[module];
    for (int i = 0; i < placement->piece_count; i++) {
        struct piece piece = placement->pieces[i];
        TRY(form_of(output->qconfig) == FORM_LEGACY
                ? write_means(output, piece, sums, tokens, error)
                : file_write(&output->files[0], piece.offset,
                             i % 2 ? &(float){(float)tokens} : sums, piece.bytes, error));
    }
    return QUENCH_OK;
}

const struct container imatrix_container = {
    .name = "imatrix",
    .default_scheme = "gguf",
    .usual_schemes = FORM_NAMES,
    .bare_files = true,
    .parse_scheme = parse_scheme,
    .name_scheme = name_scheme,
    .accepts = accepts,
    .accepts_all = accepts_all,
    .column_order = gguf_column_order,
    .module_bytes = module_bytes,
    .measure = measure,
    .lay_out = lay_out,
    .list_tensors = list_tensors,
    .write_frame = write_frame,
    .write_squares = write_squares,
};
