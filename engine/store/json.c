/* Runs and comparisons as JSON. Long arrays are written an item at a time, to save memory. */
#include <inttypes.h>
#include <jansson.h>
#include <math.h>

#include "engine/store/export.h"

enum { DUMP_FLAGS = JSON_ENCODE_ANY | JSON_REAL_PRECISION(15) };

static json_t *text_value(const char *text)
{
    json_t *value = text ? json_string(text) : json_null();
    return value ? value : json_string(quench_printable(text).text); /* it was not UTF-8 */
}

static json_t *real_value(double number)
{
    return isfinite(number) ? json_real(number) : json_null();
}

/* As text, since many readers keep only 53 bits of a number. */
static json_t *fingerprint_value(uint64_t fingerprint)
{
    return fingerprint ? json_sprintf("%016" PRIx64, fingerprint) : json_null();
}

/* Takes the value over. */
static void add(json_t **object, const char *key, json_t *value)
{
    if (json_object_set_new(*object, key, value) != 0) {
        json_decref(*object);
        *object = NULL;
    }
}

static void append(json_t **array, json_t *value)
{
    if (json_array_append_new(*array, value) != 0) {
        json_decref(*array);
        *array = NULL;
    }
}

#define ADD(object, from, member, convert) add(&(object), #member, convert((from)->member))

static json_t *kinds_value(const struct quench_kind_scores *kinds)
{
    json_t *array = json_array();
    for (enum quench_text_kind kind = 0; kind < QUENCH_TEXT_KINDS; kind++) {
        if (!kinds[kind].tokens)
            continue;
        json_t *object = json_pack("{ss}", "kind", quench_text_kind_name(kind));
        ADD(object, &kinds[kind], tokens, json_integer);
        ADD(object, &kinds[kind], perplexity, real_value);
        ADD(object, &kinds[kind], reference_perplexity, real_value);
        ADD(object, &kinds[kind], kl_mean, real_value);
        append(&array, object);
    }
    return array;
}

static json_t *worst_value(const struct quench_divergence *worst)
{
    json_t *array = json_array();
    for (int i = 0; i < QUENCH_WORST_TOKENS && worst[i].position; i++) {
        json_t *object = json_object();
        ADD(object, &worst[i], kl, real_value);
        ADD(object, &worst[i], sample, json_integer);
        ADD(object, &worst[i], position, json_integer);
        ADD(object, &worst[i], context, text_value);
        ADD(object, &worst[i], token, text_value);
        ADD(object, &worst[i], reference_top, text_value);
        ADD(object, &worst[i], top, text_value);
        append(&array, object);
    }
    return array;
}

static json_t *pairing_value(struct quench_pairing pairing)
{
    return isnan(pairing.margin)
               ? json_null()
               : json_pack("{sf sf sb}", "difference", pairing.difference, "margin", pairing.margin,
                           "beyond_noise", pairing.beyond_noise);
}

static json_t *evaluation_value(const struct quench_evaluation *evaluation)
{
    json_t *object = json_object();
    ADD(object, evaluation, tokens, json_integer);
    ADD(object, evaluation, perplexity, real_value);
    ADD(object, evaluation, perplexity_error, real_value);
    ADD(object, evaluation, reference_perplexity, real_value);
    ADD(object, evaluation, kl_mean, real_value);
    ADD(object, evaluation, kl_error, real_value);
    ADD(object, evaluation, kl_median, real_value);
    ADD(object, evaluation, kl_p99, real_value);
    ADD(object, evaluation, kl_p999, real_value);
    ADD(object, evaluation, kl_max, real_value);
    ADD(object, evaluation, top1_agreement, real_value);
    ADD(object, evaluation, fingerprint, fingerprint_value);
    ADD(object, evaluation, text, text_value);
    ADD(object, evaluation, overlaps, json_boolean);
    ADD(object, evaluation, kinds, kinds_value);

    return object;
}

static json_t *run_value(const struct quench_run *run)
{
    json_t *object = json_object();
    ADD(object, run, id, json_integer);
    add(&object, "status", text_value(quench_run_status_name(run->status)));
    ADD(object, run, name, text_value);
    ADD(object, run, note, text_value);
    ADD(object, run, model, text_value);
    ADD(object, run, output, text_value);
    ADD(object, run, recipe, text_value);
    ADD(object, run, method, text_value);
    ADD(object, run, format, text_value);
    ADD(object, run, scheme, text_value);
    ADD(object, run, scheme_label, text_value);
    ADD(object, run, kernels, text_value);
    ADD(object, run, message, text_value);
    ADD(object, run, phase, text_value);
    ADD(object, run, created, json_integer);
    ADD(object, run, source_fingerprint, fingerprint_value);
    ADD(object, run, token_fingerprint, fingerprint_value);
    ADD(object, run, calibration_tokens, json_integer);
    ADD(object, run, layer_count, json_integer);
    ADD(object, run, layers_done, json_integer);
    ADD(object, run, layers_reused, json_integer);
    ADD(object, run, fraction, real_value);
    ADD(object, run, seconds, real_value);
    add(&object, "seconds_left", real_value(run->seconds_left < 0 ? NAN : run->seconds_left));
    ADD(object, run, predicted_seconds, real_value);
    ADD(object, run, predicted_ram_bytes, json_integer);
    ADD(object, run, ram_peak_bytes, json_integer);
    ADD(object, run, output_bytes, json_integer);
    ADD(object, run, bits_per_weight, real_value);
    add(&object, "evaluation",
        run->evaluation.tokens > 0 ? evaluation_value(&run->evaluation) : json_null());
    json_t *evaluations = json_array();
    for (int i = 0; i < run->evaluation_count; i++)
        append(&evaluations, evaluation_value(&run->evaluations[i]));
    add(&object, "evaluations", evaluations);
    return object;
}

static json_t *texts_value(const char *const *texts, int count)
{
    json_t *array = json_array();
    for (int i = 0; i < count; i++)
        append(&array, text_value(texts[i]));
    return array;
}

static json_t *reals_value(const double *numbers, int count)
{
    json_t *array = json_array();
    for (int i = 0; i < count; i++)
        append(&array, real_value(numbers[i]));
    return array;
}

/* Takes the value over. */
static bool write_value(FILE *stream, json_t *value, size_t flags)
{
    bool written = value && json_dumpf(value, stream, DUMP_FLAGS | flags) == 0;
    json_decref(value);
    return written;
}

typedef json_t *item_maker(const void *source, int index);

static bool write_array(FILE *stream, item_maker *make, const void *source, int count)
{
    fputc('[', stream);
    for (int i = 0; i < count; i++) {
        fputs(i ? ",\n" : "\n", stream);
        if (!write_value(stream, make(source, i), 0))
            return false;
    }
    return fputc(']', stream) != EOF;
}

/* The object, with one more member: an array of modules. */
static bool write_with_modules(FILE *stream, json_t *object, item_maker *make, const void *source,
                               int count)
{
    fputc('{', stream);
    return write_value(stream, object, JSON_EMBED) && fputs(", \"modules\": ", stream) != EOF &&
           write_array(stream, make, source, count) && fputc('}', stream) != EOF;
}

static enum quench_status finish(FILE *stream, bool written, struct quench_error *error)
{
    if (fputc('\n', stream) == EOF || ferror(stream))
        return FAIL(error, QUENCH_FAILED, "cannot write the report: check where it goes");
    return written ? QUENCH_OK : FAIL_MEMORY(error);
}

enum quench_status quench_evaluations_json(const struct quench_eval_request *request,
                                           struct quench_evaluations results, bool worst,
                                           FILE *stream, struct quench_error *error)
{
    json_t *array = json_array();
    for (int i = 0; i < results.count; i++) {
        const struct quench_evaluation *own = &results.items[i];
        int output = i % request->output_count;
        json_t *object = evaluation_value(own);
        if (output)
            add(&object, "kl_against_first",
                pairing_value(quench_evaluation_pair(own - output, own)));
        if (results.count > 1) {
            add(&object, "output", text_value(request->outputs[output].path));
            add(&object, "run", own->run ? json_integer(own->run) : json_null());
        }
        if (worst)
            add(&object, "worst_tokens", worst_value(own->worst));
        append(&array, object);
    }
    bool written =
        write_value(stream, json_incref(results.count > 1 ? array : json_array_get(array, 0)), 0);
    json_decref(array);
    return finish(stream, written, error);
}

static json_t *listed_run(const void *source, int index)
{
    return run_value((const struct quench_run *)source + index);
}

enum quench_status quench_run_list_json(const struct quench_run_list *list, FILE *stream,
                                        struct quench_error *error)
{
    return finish(stream, write_array(stream, listed_run, list->runs, list->count), error);
}

static json_t *module_result(const void *source, int index)
{
    const struct quench_module_result *module = (const struct quench_module_result *)source + index;
    json_t *object = json_object();
    ADD(object, module, name, text_value);
    ADD(object, module, scheme, text_value);
    ADD(object, module, layer, json_integer);
    ADD(object, module, expert, json_integer);
    ADD(object, module, error, real_value);
    ADD(object, module, error_kind, text_value);
    if (module->lp_error > 0)
        ADD(object, module, lp_error, real_value);
    ADD(object, module, tokens, json_integer);
    ADD(object, module, fallback, text_value);
    return object;
}

static json_t *similarities_value(const struct quench_run_detail *detail)
{
    json_t *array = json_array();
    for (int i = 0; i < detail->similarity_count; i++) {
        const struct quench_similarity *similarity = &detail->similarities[i];
        json_t *object = json_object();
        ADD(object, similarity, layer, json_integer);
        ADD(object, similarity, whole, real_value);
        ADD(object, similarity, attention, real_value);
        ADD(object, similarity, feed_forward, real_value);
        ADD(object, similarity, peak, real_value);
        append(&array, object);
    }
    return array;
}

enum quench_status quench_run_detail_json(const struct quench_run_detail *detail, FILE *stream,
                                          struct quench_error *error)
{
    json_t *object = run_value(&detail->run), *timings = json_object(), *worst = json_array();
    for (int i = 0; i < detail->run.evaluation_count; i++)
        append(&worst, worst_value(detail->run.evaluations[i].worst));
    add(&object, "worst_tokens", worst);
    for (int i = 0; i < detail->timing_count; i++)
        add(&timings, quench_printable(detail->timings[i].phase).text,
            real_value(detail->timings[i].seconds));
    add(&object, "timings", timings);
    add(&object, "layer_similarity", similarities_value(detail));
    add(&object, "warnings", texts_value(detail->warnings, detail->warning_count));
    bool written =
        write_with_modules(stream, object, module_result, detail->modules, detail->module_count);
    return finish(stream, written, error);
}

static json_t *compared_module(const void *source, int index)
{
    const struct quench_comparison *comparison = source;
    const struct quench_compared_module *module = &comparison->modules[index];
    json_t *object = json_object();
    ADD(object, module, name, text_value);
    ADD(object, module, layer, json_integer);
    add(&object, "errors", reals_value(module->errors, comparison->run_count));
    add(&object, "error_kinds", texts_value(module->error_kinds, comparison->run_count));
    return object;
}

bool export_json(const struct quench_comparison *comparison, FILE *stream)
{
    json_t *runs = json_array(), *differences = json_array(), *object = json_object();
    for (int i = 0; i < comparison->run_count; i++) {
        const struct quench_run *own = &comparison->runs[i]->run;
        json_t *run = run_value(own), *pairings = json_array();
        for (int n = 0; i && comparison->one_source && n < own->evaluation_count; n++)
            append(&pairings, pairing_value(quench_evaluation_pair(
                                  quench_run_evaluation(&comparison->runs[0]->run,
                                                        own->evaluations[n].fingerprint),
                                  &own->evaluations[n])));
        add(&run, "kl_against_first", pairings);
        add(&run, "on_front", json_boolean(comparison->on_front[i]));
        ADD(run, comparison->runs[i], error_kind, text_value);
        add(&run, "layer_errors",
            reals_value(comparison->layer_errors + (int64_t)i * comparison->layer_count,
                        comparison->layer_count));
        append(&runs, run);
    }
    for (int i = 0; i < comparison->difference_count; i++) {
        json_t *difference = json_object();
        ADD(difference, &comparison->differences[i], key, text_value);
        add(&difference, "values",
            texts_value(comparison->differences[i].values, comparison->run_count));
        append(&differences, difference);
    }
    add(&object, "runs", runs);
    add(&object, "differences", differences);
    add(&object, "warnings", texts_value(comparison->warnings, comparison->warning_count));
    return write_with_modules(stream, object, compared_module, comparison,
                              comparison->module_count) &&
           fputc('\n', stream) != EOF;
}
