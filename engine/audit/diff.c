/* Chooses how two checkpoints can be lined up: by their own names, or as weights of one model. */
#include "engine/audit/changes.h"

struct pairing {
    const struct quench_diff_request *request;
    const char *paths[2];            /* on this disk */
    struct quench_model *sources[2]; /* of a side that is a Hugging Face model */
    struct quench_model *other;      /* the reference */
    const struct quench_model *model;
    struct reader *readers[2];
    struct catalog catalogs[2];
};

static enum quench_status open_side(struct pairing *pairing, int side, struct quench_error *error)
{
    const char *path = pairing->paths[side] = pairing->request->paths[side];
    if (quench_is_gguf(path))
        return QUENCH_OK;
    enum quench_status status = quench_model_open(
        path, QUENCH_FETCH_WEIGHTS, pairing->request->observer, &pairing->sources[side], error);
    if (status == QUENCH_OK)
        pairing->paths[side] = pairing->sources[side]->folder;
    return status == QUENCH_BAD_INPUT && path_exists(path) ? QUENCH_OK : status;
}

static enum quench_status open_readers(struct pairing *pairing, const struct quench_model *model,
                                       struct quench_error *error)
{
    enum quench_status status = QUENCH_OK;
    for (int side = 0; side < 2 && status == QUENCH_OK; side++)
        if (model != pairing->sources[side])
            status = reader_open(pairing->paths[side], model, &pairing->readers[side], error);
    pairing->model = status == QUENCH_OK ? model : NULL;
    if (status != QUENCH_OK) {
        reader_close(pairing->readers[0]);
        pairing->readers[0] = NULL;
    }
    return status;
}

static bool is_plain(const struct quench_model *model)
{
    return model && !model->checkpoint.stored;
}

/* An unquantized side is the better guide to the model's names. */
static enum quench_status find_model(struct pairing *pairing, struct quench_error *error)
{
    int first = !pairing->sources[0] || is_plain(pairing->sources[1]);
    enum quench_status status = FAIL_INPUT(error, "neither has a config.json");
    for (int i = 0; i < 2 && status == QUENCH_BAD_INPUT; i++)
        if (pairing->sources[first ^ i])
            status = open_readers(pairing, pairing->sources[first ^ i], error);
    return status;
}

static enum quench_status open_catalogs(struct pairing *pairing, struct quench_error *error)
{
    for (int side = 0; side < 2; side++)
        TRY(catalog_open(&pairing->catalogs[side], pairing->paths[side], error));
    return QUENCH_OK;
}

static enum quench_status line_up(struct pairing *pairing, struct quench_error *error)
{
    const struct quench_diff_request *request = pairing->request;
    for (int side = 0; side < 2; side++)
        TRY(open_side(pairing, side, error));
    if (is_plain(pairing->sources[0]) && is_plain(pairing->sources[1]))
        return open_catalogs(pairing, error);
    if (request->reference) {
        TRY(quench_model_open(request->reference, QUENCH_FETCH_CONFIG, request->observer,
                              &pairing->other, error));
        return open_readers(pairing, pairing->other, error);
    }
    enum quench_status status = find_model(pairing, error);
    if (status != QUENCH_BAD_INPUT)
        return status;
    TRY(open_catalogs(pairing, error));
    if (pairing->catalogs[0].kind == pairing->catalogs[1].kind)
        return QUENCH_OK;
    if (pairing->sources[0] || pairing->sources[1])
        return status;
    int side = quench_is_gguf(pairing->paths[1]);
    if (quench_is_gguf(pairing->paths[side]))
        status = quench_model_open(pairing->paths[side], QUENCH_FETCH_WEIGHTS, request->observer,
                                   &pairing->sources[side], error);
    if (pairing->sources[side])
        status = find_model(pairing, error);
    if (status == QUENCH_BAD_INPUT)
        error_prefix(
            error,
            "these formats name their tensors differently, so give their model as --reference");
    return status;
}

enum quench_status quench_diff(const struct quench_diff_request *request, bool *decoded,
                               struct quench_error *error)
{
    struct pairing pairing = {.request = request};
    enum quench_status status = line_up(&pairing, error);
    *decoded = pairing.model != NULL;
    if (status == QUENCH_OK)
        status = pairing.model ? changes_as_decoded(pairing.model, pairing.readers, request, error)
                               : changes_as_stored(pairing.catalogs, request, error);
    for (int side = 0; side < 2; side++) {
        reader_close(pairing.readers[side]);
        catalog_close(&pairing.catalogs[side]);
    }
    quench_model_close(pairing.sources[0]);
    quench_model_close(pairing.sources[1]);
    quench_model_close(pairing.other);
    return status;
}
