/* The table of servers, and the checks that concern whole formats and fused modules. */
#include "engine/recipe/serving.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/recipe/checks.h"
#include "engine/recipe/faults.h"

/* Its weights are decoded back to 16 bits, so a server sees no scheme. */
#define DENSE "dense"

enum { MOST_FORMATS = 5, MOST_CHECKS = 3 };

struct server {
    const char *name;
    const char *formats[MOST_FORMATS]; /* the best first */
    void (*checks[MOST_CHECKS])(const struct serving *serving);
};

static const struct server servers[] = {
    {"vllm", {"compressed-tensors", "gptq", "awq", DENSE}, {check_fused_modules, check_kernels}},
    {"sglang", {"compressed-tensors", "gptq", "awq", DENSE}, {check_fused_modules, check_kernels}},
    {"transformers", {"compressed-tensors", DENSE}, {check_transformers}},
    {"llama.cpp", {"gguf"}, {NULL}},
    {"gptqmodel", {"gptq", "gptq_v2", "awq", "qqq", DENSE}, {check_gptqmodel}},
    {"hqq", {"hqq"}, {check_hqq_experts}},
    {"mlc", {"mlc"}, {NULL}},
};

static const struct server any_loader = {
    .checks = {check_fused_modules, check_transformers, check_gptqmodel}};

const char *server_name_at(int index)
{
    return index < COUNT_OF(servers) ? servers[index].name : NULL;
}

static const struct server *server_find(const char *name)
{
    for (int i = 0; name && i < COUNT_OF(servers); i++)
        if (strcmp(servers[i].name, name) == 0)
            return &servers[i];
    return &any_loader;
}

static bool check_format(const struct server *server, const char *format, struct notes *notes)
{
    for (int i = 0; i < MOST_FORMATS && server->formats[i]; i++)
        if (strcmp(server->formats[i], format) == 0)
            return true;
    notes_add(notes, QUENCH_REFUSAL, "%s does not load the %s format: use --format %s",
              server->name, format, server->formats[0]);
    return false;
}

void check_fused_modules(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    const struct module *modules = qconfig->model->modules;
    struct faults faults = {0};
    int reported = NONE;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct quench_module *module = &modules[i].about;
        if (module->fused == reported || stored_alike(qconfig, i, module->fused))
            continue;
        reported = module->fused;
        struct quench_error *fault = faults_add(&faults, module->block);
        if (fault)
            error_set(fault, QUENCH_BAD_INPUT,
                      "%s is %s but %s is %s, and %s them as one fused module: give %s one "
                      "scheme, or ignore them all",
                      modules[reported].about.name, storage_name(qconfig, reported), module->name,
                      storage_name(qconfig, i),
                      serving->server ? "the server loads" : "vLLM and SGLang load",
                      module->expert >= 0 ? "all the experts of a layer" : "these modules");
    }
    faults_report(&faults, serving->severity, "fused groups", serving->notes);
}

void check_hqq_experts(const struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        if (qconfig->model->modules[i].about.expert < 0 || !qconfig_scheme(qconfig, i))
            continue;
        notes_add(serving->notes, serving->severity,
                  "hqq replaces linear layers, and transformers 5 holds routed experts in 3-D "
                  "tensors: decode those with HQQLinear.dequantize, or ignore them");
        return;
    }
}

void serving_check(const struct resolution *resolution, const char *name, int64_t cards,
                   struct notes *notes)
{
    const char *format = resolution->container->name;
    /* A format that has its loader's name has no other loader. */
    const struct server *server = server_find(name ? name : format);
    struct qconfig qconfig = resolution->qconfig;
    struct serving serving = {&qconfig, format, name, cards, name ? QUENCH_REFUSAL : QUENCH_WARNING,
                              notes};
    if (name && !check_format(server, format, notes))
        return;
    if (strcmp(format, "gguf") == 0)
        return; /* what llama.cpp cannot run is refused whether or not it is named */
    if (strcmp(format, DENSE) == 0 || resolution->container->write_squares)
        qconfig.scheme_count = 0;
    if (cards > 1 && name)
        check_split(&serving);
    else if (cards > 1)
        notes_add(notes, QUENCH_NOTE, "--tensor-parallel is checked only with --serve");
    for (int i = 0; qconfig.scheme_count && i < MOST_CHECKS && server->checks[i]; i++)
        server->checks[i](&serving);
}
