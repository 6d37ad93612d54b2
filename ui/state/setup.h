/* All that the user chooses for a run: the recipe, and the options that are no part of it. */
#ifndef QUENCH_UI_SETUP_H
#define QUENCH_UI_SETUP_H

#include "ui/support.h"
#include "ui/workbench.h"

enum setting {
    SETTING_DEVICE,
    SETTING_MAX_RAM,
    SETTING_MAX_VRAM,
    SETTING_THREADS,
    SETTING_SCRATCH,
    SETTING_NO_REUSE,
    SETTING_OUTPUT,
    SETTING_BASE_MODEL,
    SETTING_LICENSE,
    SETTING_EVAL_TEXT,
    SETTING_EVAL_SAMPLES,
    SETTING_EVAL_SEQ_LEN,
    SETTING_COUNT
};

struct setup {
    struct quench_recipe *recipe;
    char *settings[SETTING_COUNT]; /* NULL for the default */
};

struct setup setup_from_options(const struct workbench_options *options);
struct setup setup_copy(const struct setup *setup);
void setup_free(struct setup *setup);

/* The recipe's options and then the settings; NULL past the last. */
const struct quench_option *setup_option_at(int index);
const char *setup_get(const struct setup *setup, const char *key);
/* The settings that decide the calibration tokens, as one string to compare. The caller frees. */
char *setup_text_settings(const struct setup *setup);
/* What may be typed into a menu of schemes. */
const char *setup_scheme_hint(const struct setup *setup);
/* A NULL value restores the default. */
enum quench_status setup_set(struct setup *setup, const char *key, const char *value,
                             struct quench_error *error);

/* These point into the setup. */
struct quench_resources setup_resources(const struct setup *setup);
struct quench_eval_request setup_eval_request(const struct setup *setup); /* without outputs */

/* Command lines, quoted for a shell. The caller frees. `output` may be NULL. */
char *setup_command(const struct setup *setup, const char *verb, const char *model,
                    const char *output);
char *setup_eval_command(const struct setup *setup, const struct quench_eval_request *request,
                         const char *reference);
char *setup_ladder_command(const struct setup *setup, const char *model, const char *folder,
                           const char *rungs);
char *shell_word(const char *word);

#endif
