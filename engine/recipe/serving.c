/* The table of servers, and what a plan makes of their objections. */
#include "engine/recipe/serving.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/hash.h"
#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/formats/compressed_tensors/config.h"
#include "engine/model/source.h"
#include "engine/recipe/checks.h"

enum { MOST_FORMATS = 5 };

struct server {
    const char *name, *title;
    const char *formats[MOST_FORMATS]; /* the best first */
    void (*check_model)(struct serving *serving);
    void (*check_module)(struct serving *serving, int index);
    void (*check_odd)(struct serving *serving, int index);
    bool by_family;     /* its limits are known only for the families in served_families.c */
    bool ktransformers; /* as in struct serving; it serves only models with experts */
};

#define SERVED_FORMATS                                                                             \
    {                                                                                              \
        "compressed-tensors", "gptq", "gptq_v2", "awq", "dense"                                    \
    }
#define SGLANG SERVED_FORMATS, sglang_check_model, sglang_check_module, fused_check_odd, true

static const struct server SERVERS[] = {
    {"vllm", "vLLM", SERVED_FORMATS, vllm_check_model, vllm_check_module, fused_check_odd, true,
     false},
    {"sglang", "SGLang", SGLANG, false},
    {"transformers", "transformers", SERVED_FORMATS, transformers_check_model,
     transformers_check_module, transformers_check_odd, false, false},
    {"llama.cpp", "llama.cpp", .formats = {"gguf"}, .check_model = llama_cpp_check_model},
    {"gptqmodel",
     "GPTQModel",
     {"gptq", "gptq_v2", "awq", "qqq", "dense"},
     .check_model = gptqmodel_check_model},
    {"hqq", "hqq", {"hqq"}, .check_module = hqq_check_module},
    {"mlc", "MLC LLM", .formats = {"mlc"}},
    {"mlx", "mlx-lm", .formats = {"mlx"}},
    {"ktransformers", "ktransformers", SGLANG, true},
    {IK_LLAMA_CPP, IK_LLAMA_CPP, .formats = {"gguf"}, .check_model = ik_check_model},
};

bool serving_is_ik(const char *name)
{
    return name && strcmp(name, IK_LLAMA_CPP) == 0;
}

const char *server_name_at(int index)
{
    return index < COUNT_OF(SERVERS) ? SERVERS[index].name : NULL;
}

static const struct server *server_find(const char *name)
{
    for (int i = 0; name && i < COUNT_OF(SERVERS); i++)
        if (strcmp(SERVERS[i].name, name) == 0)
            return &SERVERS[i];
    return NULL;
}

static bool takes(const struct server *server, const char *format)
{
    for (int i = 0; i < MOST_FORMATS && server->formats[i]; i++)
        if (strcmp(server->formats[i], format) == 0)
            return true;
    return false;
}

bool quench_server_takes(const char *server, const char *format)
{
    return server_find(server) && takes(server_find(server), format);
}

bool serving_knows(const struct quench_model *model, const char *format, const char *name)
{
    const struct server *server = server_find(name);
    return source_family(model) && !(family_quirks(model) & FAMILY_UNTRIED) &&
           (server && server->by_family
                ? takes(server, format)
                : strcmp(format, "compressed-tensors") == 0 || strcmp(format, "dense") == 0);
}

static bool is_offered(const struct server *server, const struct qconfig *qconfig,
                       const char *format)
{
    if (serving_is_ik(server->name) && !qconfig_is_for_ik(qconfig))
        return false;
    return takes(server, format) && (!server->ktransformers || qconfig->model->info.expert_count);
}

void serving_object(struct serving *serving, enum load_outcome outcome, uint64_t key,
                    const char *format, ...)
{
    struct quench_error *fault = faults_add(&serving->faults, hash_string(key, format));
    struct quench_error *first = &serving->first[outcome], *to = fault ? fault : first;
    if (!fault && *first->message)
        return;
    va_list values;
    va_start(values, format);
    vsnprintf(to->message, sizeof to->message, format, values);
    va_end(values);
    if (!*first->message)
        *first = *to;
}

/* Fills `serving`, whose remarks the caller frees. */
static enum load_outcome examine(struct serving *serving, const struct server *server,
                                 const struct qconfig *qconfig, const char *format, int64_t cards)
{
    const struct quench_model *model = qconfig->model;
    *serving = (struct serving){.qconfig = qconfig,
                                .format = format,
                                .server = server->ktransformers ? "SGLang" : server->title,
                                .quirks = family_quirks(model),
                                .cards = cards,
                                .ktransformers = server->ktransformers};
    serving->targets_class = qconfig->scheme_count &&
                             qconfig->schemes->grid.scaling == SCALING_BLOCK &&
                             compressed_targets_class(qconfig);
    bool splits = cards > 1 && !format_is(serving, "gguf") && check_heads(serving);
    if (server->by_family && (serving->quirks & FAMILY_UNTRIED))
        notes_add(&serving->remarks, QUENCH_WARNING,
                  "%s's loader has not been tried on this architecture", serving->server);
    for (int i = 0, reported = NONE; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (server->check_odd && module->fused != reported &&
            !stored_alike(qconfig, i, module->fused)) {
            reported = module->fused;
            server->check_odd(serving, i);
        }
        if (module->expert > 0 || (module->extra && module->layer >= 0))
            continue;
        if (splits && !module->extra)
            check_split(serving, i);
        if (server->check_module)
            server->check_module(serving, i);
    }
    if (server->check_model)
        server->check_model(serving);
    enum load_outcome outcome = LOAD_STOPS;
    while (outcome != LOAD_WHOLE && !*serving->first[outcome].message)
        outcome--;
    return outcome;
}

/* The dense format's weights are decoded back to 16 bits, so a server sees no scheme. */
static bool as_served(const struct qconfig *qconfig, const char *format, struct qconfig *seen,
                      struct assignment **owned)
{
    *seen = *qconfig;
    *owned = NULL;
    if (strcmp(format, "dense") != 0)
        return true;
    seen->scheme_count = 0;
    seen->modules = *owned = calloc((size_t)qconfig->model->info.module_count, sizeof **owned);
    return *owned != NULL;
}

/* What all the servers of a format make of a qconfig. */
struct poll {
    int asked;
    unsigned whole;            /* a bit for each server */
    struct quench_error stops; /* the first such objection */
    struct notes wrong;        /* one objection from each server that would carry on */
};

static struct poll poll_servers(const struct qconfig *qconfig, const char *format, int64_t cards)
{
    struct poll poll = {0};
    for (int i = 0; i < COUNT_OF(SERVERS); i++) {
        if (!is_offered(&SERVERS[i], qconfig, format))
            continue;
        struct serving serving;
        enum load_outcome outcome = examine(&serving, &SERVERS[i], qconfig, format, cards);
        if (outcome == LOAD_WHOLE)
            poll.whole |= 1U << i;
        else if (outcome == LOAD_WRONG && !SERVERS[i].ktransformers)
            notes_add(&poll.wrong, QUENCH_REFUSAL, "%s", serving.first[outcome].message);
        else if (!*poll.stops.message)
            poll.stops = serving.first[outcome];
        poll.asked++;
        notes_free(&serving.remarks);
    }
    return poll;
}

/* Takes the objections. The first, which is the one that ends a run, names the `whole` servers. */
static void refuse(struct notes *notes, struct notes *objections, unsigned whole)
{
    struct builder others = {0};
    for (int i = 0; i < COUNT_OF(SERVERS); i++)
        if (whole >> i & 1)
            builder_format(&others, "%s--serve %s",
                           !others.length     ? "; or keep the recipe, and give "
                           : whole >> (i + 1) ? ", "
                                              : " or ",
                           SERVERS[i].name);
    for (int64_t i = 0; i < objections->count; i++)
        notes_add(notes, QUENCH_REFUSAL, "%s%s", objections->items[i].text,
                  i == 0 && others.text ? others.text : "");
    notes->failed |= others.failed || objections->failed;
    free(others.text);
    notes_free(objections);
}

static void take_remarks(struct notes *notes, struct notes *remarks)
{
    for (int64_t i = 0; i < remarks->count; i++)
        notes_add(notes, remarks->items[i].severity, "%s", remarks->items[i].text);
    notes->failed |= remarks->failed;
}

static unsigned check_named(const struct server *server, const struct qconfig *qconfig,
                            const char *format, int64_t cards, struct notes *notes)
{
    struct serving serving = {0};
    if (!takes(server, format))
        serving_object(&serving, LOAD_STOPS, 0, "%s does not load the %s format: use --format %s",
                       server->title, format, server->formats[0]);
    else
        examine(&serving, server, qconfig, format, cards);
    take_remarks(notes, &serving.remarks);
    notes_free(&serving.remarks);
    if (!serving.faults.shown_count)
        return 0;
    struct poll poll = poll_servers(qconfig, format, cards);
    notes_free(&poll.wrong);
    struct notes objections = {0};
    faults_report(&serving.faults, QUENCH_REFUSAL, "places", &objections);
    refuse(notes, &objections, poll.whole);
    return poll.whole;
}

static unsigned check_unnamed(const struct qconfig *qconfig, const char *format,
                              struct notes *notes)
{
    struct poll poll = poll_servers(qconfig, format, 1);
    if (poll.wrong.count || poll.wrong.failed) {
        refuse(notes, &poll.wrong, poll.whole);
        return poll.whole;
    }
    if (qconfig_ik_scheme(qconfig)) /* no other server can load it */
        return check_named(server_find(IK_LLAMA_CPP), qconfig, format, 1, notes);
    if (!poll.whole && *poll.stops.message)
        notes_add(notes, poll.asked == 1 ? QUENCH_WARNING : QUENCH_NOTE,
                  "no server loads this output; %s", poll.stops.message);
    for (int i = 0; poll.asked == 1 && i < COUNT_OF(SERVERS); i++)
        if (poll.whole >> i & 1)
            check_named(&SERVERS[i], qconfig, format, 1, notes);
    return 0;
}

void serving_check(struct resolution *resolution, const char *name, int64_t cards,
                   struct notes *notes)
{
    const char *format = resolution->container->name;
    struct qconfig seen;
    struct assignment *owned;
    if (resolution->container->write_squares)
        return;
    if (!as_served(&resolution->qconfig, format, &seen, &owned)) {
        notes->failed = true;
        return;
    }
    if (cards > 1 && !name)
        notes_add(notes, QUENCH_NOTE, "--tensor-parallel is checked only with --serve");
    resolution->first_serving_note = notes->count;
    resolution->right_servers = name ? check_named(server_find(name), &seen, format, cards, notes)
                                     : check_unnamed(&seen, format, notes);
    resolution->serving_notes_end = notes->count;
    free(owned);
}

void serving_waive(const struct resolution *resolution, struct notes *notes)
{
    for (int64_t i = resolution->first_serving_note; i < resolution->serving_notes_end; i++)
        if (notes->items[i].severity == QUENCH_REFUSAL)
            notes->items[i].severity = QUENCH_WARNING;
}

bool serving_survey(const struct qconfig *qconfig, const char *format, load_visitor *visit,
                    void *context)
{
    struct qconfig seen;
    struct assignment *owned;
    bool done = as_served(qconfig, format, &seen, &owned);
    for (int i = 0; done && i < COUNT_OF(SERVERS); i++) {
        if (!is_offered(&SERVERS[i], qconfig, format))
            continue;
        struct serving serving;
        struct builder detail = {0};
        enum load_outcome outcome = examine(&serving, &SERVERS[i], &seen, format, 1);
        const char *objection = serving.first[outcome].message, *way_out = strstr(objection, ": ");
        builder_format(&detail, "%.*s", (int)(way_out ? way_out - objection : 0), objection);
        for (int64_t k = 0; outcome == LOAD_WHOLE && k < serving.remarks.count; k++)
            builder_format(&detail, "%s%s", k ? "; " : "", serving.remarks.items[k].text);
        done = !detail.failed && !serving.remarks.failed;
        if (done)
            visit(context, SERVERS[i].title, outcome, detail.text ? detail.text : "");
        free(detail.text);
        notes_free(&serving.remarks);
    }
    free(owned);
    if (strcmp(format, "hqq") == 0 || strcmp(format, "qqq") == 0)
        visit(context, "transformers", LOAD_WRONG, "it does not read this format");
    return done;
}
