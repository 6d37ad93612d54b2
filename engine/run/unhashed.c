#include "engine/run/unhashed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/audit/verify.h"
#include "engine/base/hash.h"
#include "engine/model/adapter.h"

struct output_check {
    const struct quench_run *run;
    bool same;
};

static enum quench_status check_module(void *context, const struct module_record *record,
                                       const char *output, struct quench_error *error)
{
    struct output_check *check = context;
    struct file file = {0};
    uint64_t checksum = 0;
    int folder = path_is_folder(output) ? (int)strlen(output) : (int)(path_name(output) - output);
    char *path = string_format("%.*s/%s", folder, output, record->file);
    enum quench_status status =
        path ? file_open(&file, path, FILE_READ, error) : FAIL_MEMORY(error);
    for (int i = 0; i < record->placement.piece_count && status == QUENCH_OK; i++)
        status = checksum_of_piece(&file, record->placement.pieces[i], &checksum, error);
    check->same &= status == QUENCH_OK && checksum == record->checksum;
    file_close(&file);
    free(path);
    return status == QUENCH_BAD_INPUT ? QUENCH_OK : status;
}

enum quench_status unhashed_check_output(struct quench_store *store, const struct quench_run *run,
                                         bool *same, struct quench_error *error)
{
    int64_t newest;
    struct output_check check = {run, true};
    TRY(store_find_output(store, run->output, UINT64_MAX, &newest, error));
    if (!strstr(run->recipe, "emit-adapter:")) /* else the checksums cover the adapter too */
        TRY(store_visit_modules(store, run->id, check_module, &check, error));
    *same = check.same && newest == run->id;
    struct quench_gguf *file;
    if (!*same || !quench_is_gguf(run->output))
        return QUENCH_OK;
    TRY(quench_gguf_open(run->output, &file, error));
    struct stat facts; /* an external run has no modules, and began after its file was written */
    *same = quench_gguf_info(file)->bytes == run->output_bytes &&
            (strcmp(run->method, METHOD_EXTERNAL) != 0 ||
             (stat(quench_gguf_info(file)->source, &facts) == 0 && facts.st_ctime <= run->created));
    quench_gguf_close(file);
    return QUENCH_OK;
}

/* What those runs have as their source_fingerprint. */
static enum quench_status fold_in(const json_t *config, bool ordered,
                                  const struct checkpoint *checkpoint, uint64_t *hash,
                                  struct quench_error *error)
{
    TRY(config_hash(config, ordered, hash, error));
    for (int i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        const int64_t facts[] = {tensor->type, tensor->shard, tensor->offset};
        *hash = hash_bytes(hash_string(*hash, tensor->name), facts, sizeof facts);
        *hash = hash_bytes(*hash, tensor->shape, tensor->rank * (int64_t)sizeof *tensor->shape);
    }
    for (int i = 0; i < checkpoint->shard_count; i++) {
        struct stat file = {0};
        fstat(checkpoint->shards[i].descriptor, &file);
        const int64_t facts[] = {file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
        *hash = hash_bytes(*hash, facts, sizeof facts);
    }
    return QUENCH_OK;
}

enum quench_status unhashed_check_source(const struct quench_run *run,
                                         const struct quench_model *model,
                                         const struct quench_observer *observer,
                                         enum source_verdict *verdict, struct quench_error *error)
{
    uint64_t hash = 0;
    TRY(fold_in(model->config, false, checkpoint_stored(&model->checkpoint), &hash, error));
    if (model->adapter)
        TRY(fold_in(model->adapter->config, true, &model->adapter->checkpoint, &hash, error));
    struct disagreement found;
    TRY(verify_values(run->output, model, observer, &found, error));
    *verdict = found.count                       ? SOURCE_DIFFERS
               : hash == run->source_fingerprint ? SOURCE_SAME
                                                 : SOURCE_UNKNOWN;
    return QUENCH_OK;
}
