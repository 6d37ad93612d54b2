#include "engine/plan/serving_plan.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/base/string.h"
#include "engine/plan/allocation.h"
#include "engine/recipe/cache.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"

/* ktransformers' methods go by the format's name. */
static bool has_format(const struct quench_plan *plan, const char *prefix)
{
    return string_starts_with(plan->resolution.container->name, prefix);
}

static bool is_for_llama_cpp(const struct quench_plan *plan)
{
    return quench_server_takes("llama.cpp", plan->resolution.container->name);
}

static bool has_server(const struct quench_plan *plan, const char *server)
{
    const char *named = recipe_text(plan->recipe, KEY_SERVE);
    return named && strcmp(named, server) == 0;
}

static bool uses_ktransformers(const struct quench_plan *plan)
{
    return has_server(plan, "ktransformers") || has_server(plan, "sglang");
}

/* llama.cpp looks tokens up on the CPU, but a tied head needs the table on a card too. */
bool served_from_ram(const struct quench_plan *plan, int module)
{
    const struct quench_module *about = &plan->model->modules[module].about;
    bool looked_up = quench_role_is_table(about->role) && is_for_llama_cpp(plan) &&
                     plan->resolution.shared_head == NONE;
    return (about->expert >= 0 || looked_up) && recipe_switch(plan->recipe, KEY_CPU_MOE);
}

/* llama.cpp gives each card whole layers. Tensor parallelism cuts no head, latent or router. */
double served_copies(const struct quench_plan *plan, int module)
{
    const struct quench_module *about = &plan->model->modules[module].about;
    const struct decoder *decoder = plan->model->decoder;
    if (about->expert >= 0 || is_for_llama_cpp(plan))
        return 1;
    double cards = (double)recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL);
    if (module_is_router(about) || about->role == QUENCH_ROLE_Q_A ||
        about->role == QUENCH_ROLE_KV_A || strstr(about->name, ".indexer."))
        return cards;
    int64_t heads =
        decoder && !about->extra && (about->role == QUENCH_ROLE_K || about->role == QUENCH_ROLE_V)
            ? decoder_attention(decoder, about->layer)->kv_heads
            : 0;
    return heads ? fmax(1, cards / (double)heads) : 1;
}

struct quench_serving quench_plan_serving(const struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = &plan->summary;
    struct quench_serving serving = {.cards = recipe_integer(plan->recipe, KEY_TENSOR_PARALLEL),
                                     .cpu_moe = recipe_switch(plan->recipe, KEY_CPU_MOE)};
    double on_cards = (double)summary->adapter_bytes, cards = (double)serving.cards;
    int64_t rest = summary->output_bytes; /* norms and the like, which every card has */
    for (int i = 0; i < plan->model->info.module_count; i++) {
        int64_t bytes = quench_plan_module(plan, i).bytes;
        rest -= bytes;
        serving.expert_bytes += plan->model->modules[i].about.expert >= 0 ? bytes : 0;
        if (served_from_ram(plan, i))
            serving.ram_bytes += bytes;
        else
            on_cards += (double)bytes * served_copies(plan, i);
    }
    bool by_layer = is_for_llama_cpp(plan);
    on_cards += (double)rest * (by_layer ? 1 : cards);
    serving.card_weight_bytes = (int64_t)ceil(on_cards / cards);
    serving.card_cache_bytes =
        by_layer
            ? summary->serve_cache_bytes / serving.cards
            : cache_bytes_on_card(&plan->resolution.qconfig, summary->serve_context, serving.cards);
    return serving;
}

/* ktransformers' methods RAWINT4 and GPTQ_INT4 read such experts as they are. */
bool served_ram_takes(const struct quench_plan *plan, const struct scheme *scheme)
{
    if (!uses_ktransformers(plan))
        return true;
    return scheme && scheme->grid.kind == GRID_INTEGER && scheme->grid.bits == 4 &&
           scheme->grid.symmetric && scheme->inputs.kind == INPUTS_KEPT &&
           scheme->grid.group == (has_format(plan, "gptq") ? 128 : 32) && !has_format(plan, "awq");
}

void served_review(struct quench_plan *plan)
{
    const struct quench_model *model = plan->model;
    const char *named = recipe_text(plan->recipe, KEY_SERVE), *format = plan->summary.format;
    if (!recipe_switch(plan->recipe, KEY_CPU_MOE))
        return;
    if (!model->info.expert_count)
        notes_add(&plan->notes, QUENCH_REFUSAL,
                  "the model has no routed experts to keep in RAM: leave out --cpu-moe");
    else if (!is_for_llama_cpp(plan) && !uses_ktransformers(plan) &&
             !(named ? has_server(plan, "vllm") : quench_server_takes("vllm", format)))
        notes_add(&plan->notes, QUENCH_REFUSAL,
                  "only llama.cpp, vLLM and ktransformers keep experts in RAM: use --format gguf "
                  "or --serve vllm, or leave out --cpu-moe");
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        if (module->expert != 0 || module->extra ||
            served_ram_takes(plan, qconfig_scheme(&plan->resolution.qconfig, i)))
            continue;
        notes_add(&plan->notes, QUENCH_WARNING,
                  "ktransformers is known to read experts from this output into RAM only as "
                  "W4A16-g32 in compressed-tensors, or W4A16-g128 in gptq, and %s is neither",
                  module->name);
        break;
    }
}

/* ---- The command ---- */

/* The named one, or else the first that loads the output whole. */
static const char *choose_server(const struct quench_plan *plan)
{
    const char *server = recipe_text(plan->recipe, KEY_SERVE);
    for (int i = 0; !server && server_name_at(i); i++)
        if (quench_server_takes(server_name_at(i), plan->summary.format) &&
            allocation_objections(plan, &plan->resolution.qconfig, server_name_at(i)) == 0)
            server = server_name_at(i);
    return server ? server : "";
}

static void write_command(struct builder *line, const struct quench_plan *plan, const char *path)
{
    const char *server = choose_server(plan);
    struct quench_serving serving = quench_plan_serving(plan);
    int64_t context = plan->summary.serve_context;
    if (is_for_llama_cpp(plan)) {
        builder_format(line, "llama-server -m %s -c %" PRId64 " -ngl 999%s", path, context,
                       serving.cpu_moe ? " --cpu-moe" : "");
    } else if (strcmp(server, "vllm") == 0) {
        builder_format(line, "vllm serve %s --max-model-len %" PRId64, path, context);
        if (serving.cards > 1)
            builder_format(line, " --tensor-parallel-size %" PRId64, serving.cards);
        if (serving.cpu_moe) /* a limit for each card, which repacked weights may pass a little */
            builder_format(line, " --cpu-offload-gb %.0f --cpu-offload-params experts",
                           ceil(1.05 * (double)serving.ram_bytes / (double)serving.cards / GIB));
    } else if (strcmp(server, "sglang") == 0 || strcmp(server, "ktransformers") == 0) {
        builder_format(line,
                       "python -m sglang.launch_server --model-path %s --context-length %" PRId64,
                       path, context);
        if (serving.cards > 1)
            builder_format(line, " --tp-size %" PRId64, serving.cards);
        if (serving.cpu_moe || *server == 'k')
            builder_format(line, " --disable-shared-experts-fusion");
        if (serving.cpu_moe)
            builder_format(line,
                           " --kt-weight-path %s --kt-method %s --kt-num-gpu-experts 0 "
                           "--kt-cpuinfer $(nproc)",
                           path, has_format(plan, "gptq") ? "GPTQ_INT4" : "RAWINT4");
    } else if (strcmp(server, "mlx") == 0) {
        builder_format(line, "mlx_lm.server --model %s", path);
    } else if (strcmp(server, "transformers") == 0 || strcmp(server, "mlc") == 0) {
        builder_format(line, "%s serve %s", *server == 'm' ? "mlc_llm" : server, path);
    }
}

char *quench_plan_serve_command(const struct quench_plan *plan, const char *shell_path)
{
    struct builder line = {0};
    write_command(&line, plan, shell_path);
    return builder_finish(&line);
}
