/* How many tokens a plan's calibration text gives, found at a cost that its size does not raise. */
#include "engine/model/files.h"
#include "engine/plan/plan.h"
#include "engine/text/default_text.h"
#include "engine/text/input/codecs.h"
#include "engine/text/parquet/footer.h"
#include "engine/text/sources.h"

/* Usual for English and code under BPE. */
enum { BYTES_PER_TOKEN = 4 };

struct text_size {
    int64_t bytes;
    bool packed; /* some file's size tells little of its text */
    bool at_hub;
};

static enum quench_status add_source(const char *source, struct text_size *size,
                                     struct quench_error *error)
{
    size->at_hub |= source_is_hub(source);
    if (source_is_hub(source))
        return QUENCH_OK;
    struct input input;
    enum quench_status status = input_open_file(&input, source, error);
    if (status == QUENCH_OK) {
        enum codec codec = codec_of_file(&input);
        size->bytes += input.size;
        size->packed |= codec == CODEC_GZIP || codec == CODEC_ZSTD || footer_is_parquet(&input);
    }
    input_close(&input);
    return status;
}

static enum quench_status measure(const char *list, struct text_size *size,
                                  struct quench_error *error)
{
    size->bytes = list ? 0 : default_text_bytes(false);
    while (list) {
        char *source = sources_take(&list);
        enum quench_status status = source ? add_source(source, size, error) : FAIL_MEMORY(error);
        free(source);
        TRY(status);
    }
    return QUENCH_OK;
}

static enum quench_status count_tokens(const struct quench_plan *plan,
                                       const struct quench_observer *observer,
                                       struct quench_token_count *count, struct quench_error *error)
{
    struct sample_request request = plan->resolution.calibration;
    struct text_size size = {0};
    TRY(measure(request.path, &size, error));
    if (size.at_hub)
        return QUENCH_OK;
    /* A run picks its samples from the whole text. Of a large one, the first stand in for them. */
    request.evaluation =
        request.path && size.bytes > max64(MIB, BYTES_PER_TOKEN * plan->summary.tokens_asked);
    struct samples samples;
    struct notes notes = {0};
    enum quench_status status =
        samples_load(plan->model, &request, observer, &samples, &notes, error);
    if (status == QUENCH_OK)
        *count = (struct quench_token_count){request.evaluation ? QUENCH_ESTIMATED : QUENCH_COUNTED,
                                             samples.starts[samples.count], samples.longest};
    notes_free(&notes);
    samples_free(&samples);
    if (status != QUENCH_BAD_INPUT || model_vocabulary_file(plan->model))
        return status;
    int64_t tokens = divide_up(size.bytes, BYTES_PER_TOKEN);
    if (!size.packed && tokens > 0 && tokens < plan->summary.tokens_asked)
        *count =
            (struct quench_token_count){QUENCH_ESTIMATED, tokens, min64(tokens, request.length)};
    return QUENCH_OK;
}

enum quench_status quench_plan_count_tokens(struct quench_plan *plan,
                                            const struct quench_observer *observer,
                                            struct quench_token_count *count,
                                            struct quench_error *error)
{
    *count = (struct quench_token_count){.basis = QUENCH_AT_MOST};
    if (!plan->summary.calibrated || quench_plan_check(plan, error) == QUENCH_BAD_INPUT)
        return QUENCH_OK;
    TRY(count_tokens(plan, observer, count, error));
    plan_forecast(plan, *count);
    return QUENCH_OK;
}
