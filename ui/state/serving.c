#include "ui/state/serving.h"

#include <inttypes.h>

#include "ui/state/setup.h"

char *output_suggest_name(const struct quench_model *model, const struct quench_plan *plan)
{
    const struct quench_plan_summary *summary = plan ? quench_plan_summary(plan) : NULL;
    const char *label = summary ? summary->scheme_label : "out";
    struct words ending = summary && strcmp(label, "mixed") == 0
                              ? words_of("%.2fbpw", summary->bits_per_weight)
                              : words_of("%.*s", (int)strcspn(label, "-"), label);
    const char *name = text_after_last(quench_model_info(model)->source, '/');
    const char *extension = strcasestr(name, ".gguf");
    return must_format("%.*s-%s%s", (int)(extension ? (size_t)(extension - name) : strlen(name)),
                       name, ending.text,
                       summary && strcmp(summary->format, "gguf") == 0 ? ".gguf" : "");
}

char *output_run_command(const struct quench_model *model, const struct quench_plan *plan,
                         const char *source, const char *recipe)
{
    char *name = output_suggest_name(model, plan);
    char *words[] = {shell_word(source), shell_word(recipe), shell_word(name), name};
    char *command = must_format("quench run %s --recipe %s -o %s", words[0], words[1], words[2]);
    for (int i = 0; i < LENGTH(words); i++)
        free(words[i]);
    return command;
}

struct text_list serving_lines(const struct quench_plan *plan)
{
    struct quench_serving serving = quench_plan_serving(plan);
    struct text_list lines = {0};
    text_list_add(&lines, serving.cards > 1 ? must_format("each of %" PRId64, serving.cards)
                                            : must_format("on the card"));
    text_list_add(
        &lines,
        must_format("%s: %s of weights, %s of KV cache for %s tokens",
                    quench_format_size(serving.card_weight_bytes + serving.card_cache_bytes).text,
                    quench_format_size(serving.card_weight_bytes).text,
                    quench_format_size(serving.card_cache_bytes).text,
                    words_exact(quench_plan_summary(plan)->serve_context).text));
    if (!serving.expert_bytes)
        return lines;
    text_list_add(&lines, must_format(serving.cpu_moe ? "in RAM" : "experts"));
    text_list_add(
        &lines,
        serving.cpu_moe
            ? must_format("%s: the routed experts%s", quench_format_size(serving.ram_bytes).text,
                          serving.ram_bytes > serving.expert_bytes ? " and the embedding" : "")
            : must_format("%s of that, which cpu-moe would keep in RAM",
                          quench_format_size(serving.expert_bytes / serving.cards).text));
    return lines;
}

char *serving_command(const struct quench_model *model, const struct quench_plan *plan,
                      const char *output)
{
    char *suggested = output_suggest_name(model, plan);
    char *word = shell_word(output ? output : suggested);
    char *command = must(quench_plan_serve_command(plan, word));
    free(suggested);
    free(word);
    return command;
}
