/* Whether an output was made from the model that is given as its source. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/audit/changes.h"
#include "engine/audit/file_set.h"
#include "engine/audit/verify.h"
#include "engine/model/fingerprint.h"

/*
 * |Q - W|^2 / |W|^2 is 1 for Q = 0 and about 2 for unrelated weights. Vectors are never quantized,
 * and rounding to bf16 leaves under 2^-16.
 */
static const double MOST_MATRIX_ERROR = 1.2, MOST_VECTOR_ERROR = 0x1p-16;

struct comparing {
    const struct quench_model *model;
    struct disagreement *found;
};

static void judge(void *context, const struct quench_change *change)
{
    const struct comparing *comparing = context;
    const struct checkpoint *checkpoint = &comparing->model->checkpoint;
    int tensor = checkpoint_find(checkpoint, change->name);
    bool is_vector = tensor != NONE && checkpoint->tensors[tensor].rank == 1;
    if (change->kind == QUENCH_CHANGED &&
        change->error > (is_vector ? MOST_VECTOR_ERROR : MOST_MATRIX_ERROR) &&
        !comparing->found->count++)
        snprintf(comparing->found->first, sizeof comparing->found->first, "%s", change->name);
}

enum quench_status verify_values(const char *path, const struct quench_model *model,
                                 const struct quench_observer *observer, struct disagreement *found,
                                 struct quench_error *error)
{
    struct reader *sides[2] = {NULL, NULL};
    struct quench_diff_request request = {
        .observer = observer, .visit = judge, .context = &(struct comparing){model, found}};
    *found = (struct disagreement){0};
    TRY(reader_open(path, model, &sides[1], error));
    enum quench_status status = changes_as_decoded(model, sides, &request, error);
    reader_close(sides[1]);
    return status;
}

/* For a manifest without hashes. A merged adapter may have replaced any tensor. */
static enum quench_status check_by_values(struct verifying *verifying, struct quench_error *error)
{
    struct disagreement found = {0};
    enum quench_status status =
        doc_names_adapter(verifying->path)
            ? QUENCH_OK
            : verify_values(verifying->path, verifying->source, verifying->observer, &found, error);
    if (status == QUENCH_BAD_INPUT)
        FAULT(verifying, "it cannot be read as a form of the reference: %s", error->message);
    else if (found.count)
        FAULT(verifying,
              "it was not made from the reference: %d tensors are further from it than rounding "
              "explains, first %s",
              found.count, found.first);
    else
        notes_add(&verifying->notes, QUENCH_WARNING,
                  "quench 0.1.0 recorded no hash of the source, so a close relative of the "
                  "reference cannot be ruled out: convert it again to be sure");
    return status == QUENCH_BAD_INPUT ? QUENCH_OK : status;
}

enum quench_status verify_source(struct verifying *verifying, struct quench_error *error)
{
    const struct quench_model *source = verifying->source;
    const json_t *hashes = json_object_get(verifying->manifest, "source");
    if (!hashes)
        return check_by_values(verifying, error);
    struct file_set tokenizer = {.reads = true};
    uint64_t weights, config = 0;
    TRY(checkpoint_hash_finish(checkpoint_stored(&source->checkpoint), verifying->observer,
                               &weights, error));
    TRY(config_hash(source->config, false, &config, error));
    TRY(file_set_add_tokenizer(&tokenizer, source->folder, error));
    if (!checksum_is(hashes, "weights", weights))
        FAULT(verifying, "it was made from other weights than the reference's");
    if (!checksum_is(hashes, "config", config))
        FAULT(verifying, "it was made with another config.json than the reference's");
    if (!checksum_is(hashes, "tokenizer", tokenizer.hash))
        FAULT(verifying,
              "it was made with another tokenizer or chat template than the reference's");
    return QUENCH_OK;
}
