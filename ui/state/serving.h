/* What it takes to serve a plan's output, in words, for the workbench and the commands alike. */
#ifndef QUENCH_UI_SERVING_H
#define QUENCH_UI_SERVING_H

#include "engine/quench.h"
#include "ui/support.h"

/* "Llama-3-8B-Q4_K_M.gguf", or for a mix "Llama-3-8B-5.50bpw.gguf". The caller frees. */
char *output_suggest_name(const struct quench_model *model, const struct quench_plan *plan);
/* The command line that writes it from a recipe file. The caller frees. */
char *output_run_command(const struct quench_model *model, const struct quench_plan *plan,
                         const char *source, const char *recipe);
/* Labels and their texts in turn. */
struct text_list serving_lines(const struct quench_plan *plan);
/* Empty if there is none. Without an `output` the name is suggested. The caller frees. */
char *serving_command(const struct quench_model *model, const struct quench_plan *plan,
                      const char *output);

#endif
