/* Which entry of an importance matrix belongs to which module. */
#include "engine/formats/imatrix.h"

#include <inttypes.h>
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"

#define OWN_FILE "use this model's, or leave out --imatrix and give --method imatrix"

struct gguf_name imatrix_name(const struct quench_module *module)
{
    return module->tied ? gguf_name(NONE, "token_embd", ".weight") : gguf_module_name(module);
}

const struct imatrix_entry *imatrix_find(const struct imatrix *imatrix,
                                         const struct quench_module *module)
{
    /* Converters differ in which of these they fuse. */
    static const char *const partners[][2] = {
        {"attn_q", "attn_qkv"},
        {"attn_k", "attn_qkv"},
        {"attn_v", "attn_qkv"},
        {"attn_qkv", "attn_q"},
        {"attn_qkv", "attn_qkv_gate"},
        {"attn_gate", "attn_qkv_gate"},
        {"ssm_beta", "ssm_beta_alpha"},
        {"ssm_alpha", "ssm_beta_alpha"},
        {"hc_attn_down", "hc_attn_down_inject"},
        {"hc_attn_inject", "hc_attn_down_inject"},
        {"hc_ffn_down", "hc_ffn_down_inject"},
        {"hc_ffn_inject", "hc_ffn_down_inject"},
        {"ffn_gate_exps", "ffn_gate_up_exps"},
        {"ffn_up_exps", "ffn_gate_up_exps"},
    };
    const char *stem = gguf_module_stem(module);
    if (!stem)
        return NULL;
    const struct imatrix_entry *entry = imatrix_entry(imatrix, imatrix_name(module).text);
    for (int i = 0; !entry && i < COUNT_OF(partners); i++)
        if (strcmp(stem, partners[i][0]) == 0)
            entry =
                imatrix_entry(imatrix, gguf_name(module->layer, partners[i][1], ".weight").text);
    return entry;
}

bool imatrix_usually_has(const struct quench_module *module)
{
    return module->layer != NONE && !module->extra && module->role != QUENCH_ROLE_KV_B &&
           !quench_role_is_table(module->role);
}

void imatrix_review(const struct imatrix *imatrix, const struct qconfig *qconfig,
                    struct notes *notes)
{
    const struct quench_model *model = qconfig->model;
    const char *path = imatrix->file.path, *first_missing = NULL;
    int found = 0, missing = 0;
    for (int i = 0; i < model->info.module_count; i++) {
        const struct quench_module *module = &model->modules[i].about;
        const struct imatrix_entry *entry = imatrix_find(imatrix, module);
        int64_t needed = module->columns * (module->expert == NONE ? 1 : model->info.expert_count);
        bool grouped = entry && string_ends_with(module->name, ".wo_a") && entry->count > needed &&
                       entry->count % needed == 0;
        if (entry && entry->count != needed && !grouped) {
            notes_add(notes, QUENCH_REFUSAL,
                      "%s has %" PRId64 " values for %s, where this model needs %" PRId64
                      ", so it is another model's imatrix: " OWN_FILE,
                      path, entry->count, entry->name, needed);
            return;
        }
        found += entry != NULL;
        if (!entry && qconfig_scheme(qconfig, i) && imatrix_usually_has(module) && !missing++)
            first_missing = module->name;
    }
    if (!found)
        notes_add(notes, QUENCH_REFUSAL, "%s names none of this model's tensors: " OWN_FILE, path);
    else if (missing)
        notes_add(notes, QUENCH_WARNING,
                  "%s lacks %d of the quantized modules, the first being %s; their columns will "
                  "count alike",
                  path, missing, first_missing);
}
