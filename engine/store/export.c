/* The kinds of export, and CSV. */
#include "engine/store/export.h"

#include <inttypes.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/replace.h"
#include "engine/base/string.h"
#include "engine/store/compare.h"

enum { LARGEST_EXPORT = 64 * MIB };

/* As a spreadsheet would take it. A plain number may keep its sign. */
static bool looks_like_formula(const char *text)
{
    char *end;
    (void)strtod(text, &end);
    return *text && (strchr("=@\t\r", *text) || (strchr("+-", *text) && *end));
}

static void write_field(FILE *stream, const char *text)
{
    bool quoted = strpbrk(text, ",\"\r\n") != NULL;
    fputs(quoted ? "\"" : "", stream);
    fputs(looks_like_formula(text) ? "'" : "", stream);
    for (; *text; text++) {
        if (*text == '"')
            fputc('"', stream);
        fputc(*text, stream);
    }
    fputs(quoted ? "\"" : "", stream);
}

static void write_number(FILE *stream, double number)
{
    fputc(',', stream);
    if (isfinite(number))
        fprintf(stream, "%.15g", number);
}

#define SCORE(member)                                                                              \
    {                                                                                              \
#member, offsetof(struct quench_evaluation, member)                                        \
    }

static const struct {
    const char *name;
    size_t offset; /* of a double */
} scores[] = {
    SCORE(perplexity),     SCORE(kl_mean), SCORE(kl_error), SCORE(kl_median),        SCORE(kl_p99),
    SCORE(top1_agreement), SCORE(kl_p999), SCORE(kl_max),   SCORE(perplexity_error),
};

/* Rows of the kind "run" for the first text, and "evaluation" for each other. */
static void write_scores(const struct quench_comparison *comparison, int text, FILE *stream)
{
    const struct quench_evaluation *on =
        text < comparison->text_count ? &comparison->texts[text] : NULL;
    for (int i = -1; i < COUNT_OF(scores); i++) {
        fprintf(stream, "\n%s,%s,", text ? "evaluation" : "run", i < 0 ? "text" : scores[i].name);
        for (int run = 0; run < comparison->run_count; run++) {
            const struct quench_evaluation *own =
                on ? quench_run_evaluation(&comparison->runs[run]->run, on->fingerprint) : NULL;
            if (own && i >= 0) {
                write_number(stream, *(const double *)((const char *)own + scores[i].offset));
            } else {
                fputc(',', stream);
                write_field(stream, own ? own->text : "");
            }
        }
    }
}

static const char *const cost_names[] = {"output_bytes", "bits_per_weight", "seconds",
                                         "ram_peak_bytes"};

static double cost(const struct quench_run *run, int index)
{
    double measured = run->ram_peak_bytes ? 1 : NAN;
    return (double[]){(double)run->output_bytes, run->bits_per_weight, measured * run->seconds,
                      measured * (double)run->ram_peak_bytes}[index];
}

static void write_run_rows(const struct quench_comparison *comparison, FILE *stream)
{
    fputs("\nrun,name,", stream);
    for (int run = 0; run < comparison->run_count; run++) {
        fputc(',', stream);
        write_field(stream, comparison->runs[run]->run.name);
    }
    for (int i = 0; i < COUNT_OF(cost_names); i++) {
        fprintf(stream, "\nrun,%s,", cost_names[i]);
        for (int run = 0; run < comparison->run_count; run++)
            write_number(stream, cost(&comparison->runs[run]->run, i));
    }
    for (int text = 0; text == 0 || text < comparison->text_count; text++)
        write_scores(comparison, text, stream);
    fputs("\nrun,error_kind,", stream);
    for (int run = 0; run < comparison->run_count; run++)
        fprintf(stream, ",%s",
                comparison->runs[run]->error_kind ? comparison->runs[run]->error_kind : "");
    for (int i = 0; i < comparison->difference_count; i++) {
        fputs("\nrecipe,", stream);
        write_field(stream, comparison->differences[i].key);
        fputc(',', stream);
        for (int run = 0; run < comparison->run_count; run++) {
            const char *value = comparison->differences[i].values[run];
            fputc(',', stream);
            write_field(stream, strcmp(value, ABSENT) == 0 ? "" : value);
        }
    }
}

/* One table with a column for each run. `kind` tells its sorts of row apart. */
static bool export_csv(const struct quench_comparison *comparison, FILE *stream)
{
    fputs("kind,name,layer", stream);
    for (int run = 0; run < comparison->run_count; run++)
        fprintf(stream, ",run %" PRId64, comparison->runs[run]->run.id);
    write_run_rows(comparison, stream);
    for (int layer = 0; layer < comparison->layer_count; layer++) {
        fprintf(stream, "\nlayer,mean error,%d", layer);
        for (int run = 0; run < comparison->run_count; run++)
            write_number(stream, comparison->layer_errors[run * comparison->layer_count + layer]);
    }
    for (int i = 0; i < comparison->module_count; i++) {
        const struct quench_compared_module *module = &comparison->modules[i];
        fputs("\nmodule,", stream);
        write_field(stream, module->name);
        write_number(stream, module->layer < 0 ? NAN : (double)module->layer);
        for (int run = 0; run < comparison->run_count; run++)
            write_number(stream, module->errors[run]);
    }
    fputc('\n', stream);
    return !ferror(stream);
}

typedef bool export_writer(const struct quench_comparison *comparison, FILE *stream);

static const struct export_kind {
    const char *extension;
    export_writer *write;
    const char *start, *mark; /* an earlier export begins with the one, and holds the other */
} kinds[] = {
    {".csv", export_csv, "kind,name,layer,run ", "\nrun,output_bytes,"},
    {".json", export_json, "{\"runs\": [{\"id\": ", "\"on_front\": "},
    {".svg", export_svg, "<svg ", "<title>quench: runs compared</title>"},
};

static bool holds_export(const char *path, const void *context)
{
    const struct export_kind *kind = context;
    struct quench_error ignored;
    char *text;
    bool own = quench_text_load(path, LARGEST_EXPORT, &text, &ignored) == QUENCH_OK &&
               string_starts_with(text, kind->start) && strstr(text, kind->mark);
    free(text);
    return own;
}

static enum quench_status kind_of(const char *path, struct file_kind *kind,
                                  struct quench_error *error)
{
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        *kind = (struct file_kind){"an exported comparison", holds_export, &kinds[i]};
        if (string_has_extension(path, kinds[i].extension))
            return QUENCH_OK;
    }
    return FAIL_INPUT(error, "cannot export to %s: end the name with .csv, .json or .svg", path);
}

enum quench_status quench_comparison_check_path(const char *path, struct quench_error *error)
{
    struct file_kind kind;
    TRY(kind_of(path, &kind, error));
    return replace_check(path, kind, error);
}

/* Without a `write`, as the path's ending says. */
static enum quench_status save(const struct quench_comparison *comparison, const char *path,
                               export_writer *write, struct quench_error *error)
{
    struct file_kind kind;
    TRY(kind_of(path, &kind, error));
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    write = write ? write : ((const struct export_kind *)kind.context)->write;
    bool written = stream && write(comparison, stream);
    enum quench_status status = stream && fclose(stream) == 0 && written && text
                                    ? replace_save(path, kind, text, error)
                                    : FAIL_MEMORY(error);
    free(text);
    return status;
}

enum quench_status quench_comparison_save(const struct quench_comparison *comparison,
                                          const char *path, struct quench_error *error)
{
    return save(comparison, path, NULL, error);
}

enum quench_status export_size_plot(const struct quench_comparison *comparison, const char *path,
                                    struct quench_error *error)
{
    return save(comparison, path, export_sizes_svg, error);
}

enum quench_status quench_comparison_json(const struct quench_comparison *comparison, FILE *stream,
                                          struct quench_error *error)
{
    return export_json(comparison, stream)
               ? QUENCH_OK
               : FAIL(error, QUENCH_FAILED, "cannot write the report: out of memory, or of room");
}
