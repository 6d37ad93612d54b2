/*
 * A loader that cannot place a tensor often leaves the weight random and carries on. So a module
 * is quantized only if one of that name has been seen to load, in that architecture and stored so.
 */
#include "engine/recipe/check_verified.h"

#include <string.h>

#include "engine/base/json.h"
#include "engine/formats/compressed_tensors/container.h"
#include "engine/formats/compressed_tensors/schemes.h"
#include "engine/formats/gguf_source/model.h"
#include "engine/formats/hf/dense.h"
#include "engine/model/source.h"
#include "engine/model/verified.h"
#include "engine/recipe/serving.h"

/* Whether a member is a string that has this among its words. */
static bool lists(const json_t *object, const char *key, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = json_string_value(json_object_get(object, key)); at && *at;) {
        size_t span = strcspn(at, " ");
        if (span == length && memcmp(at, word, length) == 0)
            return true;
        at += span + (at[span] == ' ');
    }
    return false;
}

static const char *storage_of(const struct container *container, const struct scheme *scheme)
{
    if (container == &dense_container)
        return "packed";
    if (container != &compressed_tensors_container)
        return strcmp(container->name, "gptq_v2") == 0 ? "gptq" : container->name;
    enum code_form form = compressed_form(scheme);
    return form == CODES_PACKED || form == CODES_E2M1 ? "packed" : "bytes";
}

static const char *kind_of(const struct module *module)
{
    if (module->about.extra || module->about.layer < 0)
        return module->about.role == QUENCH_ROLE_HEAD && !module->about.extra ? "head" : "others";
    return module->about.expert >= 0 ? "experts" : module->sensitive ? "sensitive" : "linears";
}

/*
 * The first quantized module that the line, which may be NULL, does not cover; else the count.
 * `served`: the serving check answers for the decoder's usual modules.
 */
static int first_uncovered(const struct resolution *resolution, const json_t *line, bool served)
{
    const struct quench_model *model = resolution->qconfig.model;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct module *module = &model->modules[i];
        const struct scheme *scheme = qconfig_scheme(&resolution->qconfig, i);
        /* A dense output has the source's tensors, unless its head is untied. */
        bool unchanged = resolution->container == &dense_container &&
                         (module->about.layer >= 0 || module->about.extra);
        if (!scheme || unchanged || (served && !module->about.extra && !module->sensitive))
            continue;
        if (!lists(json_object_get(line, "verified"), kind_of(module),
                   storage_of(resolution->container, scheme)) ||
            (module->about.layer >= 0 && module->about.expert <= 0 && /* the others are alike */
             !lists(line, "modules", name_within_layer(&module->about).text)))
            return i;
    }
    return model->info.module_count;
}

/* What the lines for the model's model_type say of this output. */
struct finding {
    bool of_class, of_stack; /* some line is */
    int uncovered;           /* as first_uncovered, by the line that covers most */
    const json_t *verified;  /* that line's, or NULL */
};

static struct finding consult(const struct resolution *resolution, const json_t *lines, bool served)
{
    const struct quench_model *model = resolution->qconfig.model;
    struct finding finding = {.uncovered = first_uncovered(resolution, NULL, served)};
    size_t i;
    const json_t *line;
    json_array_foreach(lines, i, line)
    {
        bool of_class = verified_is_of_class(line, model);
        bool of_stack = verified_is_of_stack(line, model);
        const json_t *verified = json_object_get(line, "verified");
        int uncovered = of_class && of_stack ? first_uncovered(resolution, line, served) : NONE;
        finding.of_class |= of_class;
        finding.of_stack |= of_stack;
        if (uncovered >= finding.uncovered && json_object_size(verified)) {
            finding.uncovered = uncovered;
            finding.verified = verified;
        }
    }
    return finding;
}

static const char *explain_module(const struct resolution *resolution,
                                  const struct finding *finding, struct quench_error *cause)
{
    const struct quench_model *model = resolution->qconfig.model;
    const struct module *module = &model->modules[finding->uncovered];
    const struct scheme *scheme = qconfig_scheme(&resolution->qconfig, finding->uncovered);
    const char *kind = kind_of(module);
    error_set(cause, QUENCH_BAD_INPUT,
              "%.400s of %.100s is not known to load as %s in the %s format", module->about.name,
              model->info.architecture, scheme->name, resolution->container->name);
    if (lists(finding->verified, kind, storage_of(resolution->container, scheme)))
        return "ignore it, or "; /* its name is new */
    if (lists(finding->verified, kind, "packed"))
        return "use --format compressed-tensors with W4A16 or W8A16, or ";
    if (lists(finding->verified, kind, "bytes"))
        return "use --format compressed-tensors with FP8_DYNAMIC, or ";
    if (strcmp(kind, "linears") == 0)
        return "use --format dense, or ";
    return module->about.expert >= 0 ? "ignore '*.experts.*', or " : "ignore it, or ";
}

/* The way out, with *cause filled; or NULL if the output is known to load. */
static const char *find_fault(const struct resolution *resolution, const json_t *lines,
                              const char *server, struct quench_error *cause)
{
    const struct quench_model *model = resolution->qconfig.model;
    const char *type = model->info.architecture, *format = resolution->container->name;
    bool served = serving_knows(model, format, server);
    struct finding finding = consult(resolution, lines, served);
    struct short_name stack = model_stack(model);
    bool renames = resolution->container->decoder_only || resolution->container->write_squares;
    bool family = renames ? source_family(model) != NULL : verified_as_family(model),
         known = json_array_size(lines);
    bool covered = finding.uncovered == model->info.module_count;
    if (gguf_of_source(model) && !finding.of_class && !family && !served) {
        error_set(cause, QUENCH_BAD_INPUT,
                  "a GGUF file holds only the decoder, and %.100s is not known to load so", type);
        return "use --format gguf, start from the Hugging Face model, or ";
    }
    /* Code of its own under another class's name may do anything with a family's tensors. */
    if (known && !finding.of_class &&
        (family || served ? json_member(model->config, "auto_map") != NULL : !covered)) {
        error_set(cause, QUENCH_BAD_INPUT, "%.100s is not known to load as the class %.100s", type,
                  model_class(model) ? model_class(model) : "that holds this decoder");
        return family || served ? "" : "use --format dense, or ";
    }
    bool plain = model->config == model->text_config &&
                 (strcmp(stack.text, "model.layers.") == 0 || strcmp(stack.text, "layers.") == 0);
    /* A wrapper counts as served only under its published prefix. */
    plain |= served && model->config != model->text_config;
    if (known && !renames && !finding.of_stack && (family || served ? !plain : finding.of_class)) {
        error_set(cause, QUENCH_BAD_INPUT,
                  "the layers' names have the prefix '%.200s', under which loaders are not known "
                  "to find those of %.100s",
                  stack.text, type);
        return "save the model itself with save_pretrained, or ";
    }
    if (family || covered)
        return NULL;
    if (!served && serving_knows(model, format, "vllm")) {
        error_set(cause, QUENCH_BAD_INPUT,
                  "in the %s format, %.100s is known to load only in vLLM and SGLang", format,
                  type);
        return "name one with --serve, or ";
    }
    if (finding.verified || served)
        return explain_module(resolution, &finding, cause);
    error_set(cause, QUENCH_BAD_INPUT,
              "the architecture %.100s is not known to load once it is quantized", type);
    return resolution->container == &dense_container ? "ignore its head and embedding, or "
                                                     : "use --format dense, or ";
}

void verified_check(struct resolution *resolution, const char *server, struct notes *notes)
{
    json_t *lines = verified_lines(resolution->qconfig.model);
    notes->failed |= !lines;
    struct quench_error cause;
    const char *way_out = find_fault(resolution, lines, server, &cause);
    json_decref(lines);
    if (!way_out)
        return;
    if (resolution->allows_unverified)
        notes_add(notes, QUENCH_WARNING, "%s: check that the output loads whole", cause.message);
    else
        notes_add(notes, QUENCH_WARNING,
                  "%s, and a loader may leave weights random without an error: %sgive --unverified "
                  "to write it all the same",
                  cause.message, way_out);
    if (!notes->failed)
        resolution->unverified = notes->items[notes->count - 1].text;
}
