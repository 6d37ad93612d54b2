/* tensor_names.h, over the contents of the model's GGUF file. */
#include "engine/formats/tensor_names.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/gguf/contents.h"
#include "engine/model/prediction.h"
#include "engine/model/settings.h"

_Static_assert(sizeof((struct tensor_name){0}).text == GGUF_NAME_ROOM, "names are copied whole");

struct selection {
    const struct quench_model *model;
    name_test *test;
    void *context;
    int *marks; /* for each module */
    struct tensor_name *unquantized;
};

bool tensor_names_meant(const char *pattern)
{
    static const char *const words[] = {"blk",    "attn_",      "ffn_",      "_exps",
                                        "_shexp", "token_embd", "output",    "rope_f",
                                        "ssm_",   "nextn",      "shortconv", "ple_"};
    for (int i = 0; i < COUNT_OF(words); i++)
        if (strstr(pattern, words[i]))
            return true;
    return false;
}

static enum quench_status select_content(void *context, const struct content *content,
                                         struct quench_error *error)
{
    const struct selection *selection = context;
    bool matches;
    TRY(selection->test(selection->context, content->tensor.name, &matches, error));
    const struct quench_model *model = selection->model;
    int count = content_slab_count(content);
    /* Files also hold kv_b whole, and some modules joined. */
    const struct quench_module *about = &model->modules[count ? content->module : 0].about;
    const char *other = content->kind == CONTENT_KEY_HALF ? gguf_module_stem(about)
                        : count ? gguf_join_of(model, content->module).stem
                                : NULL;
    if (!matches && other &&
        (content->kind == CONTENT_KEY_HALF || gguf_join_of(model, content->module).usual))
        TRY(selection->test(selection->context, gguf_name(about->layer, other, ".weight").text,
                            &matches, error));
    for (int i = 0; matches && i < count; i++)
        selection->marks[content_slab(model, content, i).module] = true;
    if (matches && !count)
        memcpy(selection->unquantized->text, content->tensor.name, GGUF_NAME_ROOM);
    return QUENCH_OK;
}

/* Lists also name the prediction layer of a model whose file lacks it. */
static enum quench_status select_absent(void *context, const struct content *content,
                                        struct quench_error *error)
{
    static const char *const own[] = {"eh_proj", "embed_tokens",     "enorm",
                                      "hnorm",   "shared_head_head", "shared_head_norm"};
    int layers = ((const struct selection *)context)->model->info.layer_count;
    struct gguf_name prefix = gguf_name(layers - 1, "", "");
    struct content absent = {CONTENT_ELEMENTS, .module = NONE};
    char *name = absent.tensor.name;
    for (int i = 0; strcmp(content->tensor.name, "output_norm.weight") == 0 && i < COUNT_OF(own);
         i++) {
        snprintf(name, GGUF_NAME_ROOM, "blk.%d.nextn.%s.weight", layers, own[i]);
        TRY(select_content(context, &absent, error));
    }
    if (!string_starts_with(content->tensor.name, prefix.text))
        return QUENCH_OK;
    memcpy(name, gguf_name(layers, content->tensor.name + strlen(prefix.text), "").text,
           GGUF_NAME_ROOM);
    return select_content(context, &absent, error);
}

enum quench_status tensor_names_select(const struct quench_model *model, name_test *test,
                                       void *context, int *modules, int *count,
                                       struct tensor_name *unquantized, struct quench_error *error)
{
    struct selection selection = {model, test, context, modules, unquantized};
    *count = 0;
    memset(modules, 0, (size_t)model->info.module_count * sizeof *modules);
    TRY(contents_visit(model, select_content, &selection, error));
    /* Lists written for other models name the head, which a tied model has no tensor for. */
    struct content head = {CONTENT_ELEMENTS, {.name = "output.weight"}, .module = NONE};
    if (model->decoder && model->modules[model->decoder->head].about.tied)
        TRY(select_content(&selection, &head, error));
    for (int i = 0; i < model->info.module_count; i++)
        if (modules[i])
            modules[(*count)++] = i;
    bool predicts = config_first(model->text_config, PREDICTION_KEYS) ||
                    (model->decoder && model->decoder->family->prediction_apart);
    unquantized->absent = predicts && !*count && !unquantized->text[0];
    return unquantized->absent ? contents_visit(model, select_absent, &selection, error)
                               : QUENCH_OK;
}

static enum quench_status compare_stem(void *context, const struct content *content,
                                       struct quench_error *error)
{
    (void)error;
    struct nearest_stem *nearest = context;
    const char *name = content->tensor.name;
    struct tensor_name stem;
    if (string_starts_with(name, "blk."))
        name += strspn(name, "blk") + strspn(name + 3, ".0123456789");
    snprintf(stem.text, sizeof stem.text, "%.*s", (int)strcspn(name, "."), name);
    int edits = string_distance(nearest->word.text, stem.text);
    if (edits < nearest->edits)
        *nearest = (struct nearest_stem){nearest->word, stem, edits};
    return QUENCH_OK;
}

struct nearest_stem tensor_names_nearest(const struct quench_model *model, const char *pattern)
{
    struct nearest_stem nearest = {.edits = INT_MAX};
    for (size_t length; *pattern; pattern += length ? length : 1) {
        length = strspn(pattern, "abcdefghijklmnopqrstuvwxyz_");
        if (length > strlen(nearest.word.text) && strncmp(pattern, "weight", length) != 0)
            snprintf(nearest.word.text, sizeof nearest.word.text, "%.*s", (int)length, pattern);
    }
    contents_visit(model, compare_stem, &nearest, &(struct quench_error){0});
    return nearest;
}

struct quench_gguf_name quench_module_gguf_name(const struct quench_module *module)
{
    struct quench_gguf_name name;
    struct gguf_name whole = gguf_module_name(module);
    int length = (int)strlen(whole.text) - (int)strlen(".weight");
    snprintf(name.text, sizeof name.text, "%.*s", length > 0 ? length : 0, whole.text);
    return name;
}
