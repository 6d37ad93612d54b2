#include "ui/state/draft.h"

#include <math.h>

enum { NOTE_GIST = 32 }; /* notes that start alike differ only in their figures */

const struct setup *draft_setup(const struct draft *draft)
{
    return &draft->revisions[draft->current].setup;
}

const struct quench_plan *draft_shown_plan(const struct draft *draft)
{
    return draft->trial_plan ? draft->trial_plan : draft->plan;
}

const struct quench_recipe *draft_shown_recipe(const struct draft *draft)
{
    return draft->trial_plan ? draft->trial.recipe : draft_setup(draft)->recipe;
}

struct cost draft_cost(const struct draft *draft, const struct quench_plan *plan)
{
    struct quench_error refusal;
    if (!plan || quench_plan_check(plan, &refusal) == QUENCH_BAD_INPUT)
        return (struct cost){.kl = NAN};
    const struct quench_plan_summary *summary = quench_plan_summary(plan);
    return (struct cost){
        .known = true,
        .token_basis = summary->token_basis,
        .output_bytes = summary->output_bytes,
        .ram_bytes = summary->ram_peak_bytes,
        .vram_bytes = summary->vram_peak_bytes,
        .bits_per_weight = summary->bits_per_weight,
        .seconds = summary->seconds,
        .kl = draft->probe ? quench_plan_kl(plan, draft->probe, NULL) : NAN,
    };
}

static struct quench_plan *plan_of(const struct draft *draft, const struct setup *setup,
                                   struct quench_error *error)
{
    struct quench_plan *plan = NULL;
    struct quench_resources resources = setup_resources(setup);
    /* The name is settled when the run starts; until then it only says which disk is meant. */
    const char *output = setup->settings[SETTING_OUTPUT];
    if (!draft->model || quench_plan_make_for(draft->model, setup->recipe, draft->tokens,
                                              &resources, output, &plan, error) != QUENCH_OK)
        return NULL;
    return plan;
}

static bool has_note(const struct quench_plan *plan, const char *text)
{
    const struct quench_note *note;
    for (int i = 0; plan && (note = quench_plan_note(plan, i)); i++)
        if (strncmp(note->text, text, NOTE_GIST) == 0)
            return true;
    return false;
}

static const char *first_new_warning(const struct quench_plan *old, const struct quench_plan *plan)
{
    const struct quench_note *note;
    struct quench_error problem;
    if (!plan || quench_plan_check(plan, &problem) != QUENCH_OK)
        return NULL; /* what stops the run comes first */
    for (int i = 0; (note = quench_plan_note(plan, i)); i++)
        if (note->severity == QUENCH_WARNING && !has_note(old, note->text))
            return note->text;
    return NULL;
}

static void follow_text(struct draft *draft)
{
    char *settings = setup_text_settings(draft_setup(draft));
    draft->counted = draft->counted && strcmp(settings, draft->text_settings) == 0;
    free(draft->text_settings);
    draft->text_settings = settings;
    if (!draft->counted) {
        draft->tokens = (struct quench_token_count){0};
        text_replace(&draft->text_fault, NULL);
    }
}

static void replan(struct draft *draft)
{
    follow_text(draft);
    draft_end_trial(draft);
    draft->before = draft_cost(draft, draft->plan);
    struct quench_plan *old = draft->plan;
    draft->plan = plan_of(draft, draft_setup(draft), &draft->problem);
    draft->new_warning = first_new_warning(old, draft->plan);
    quench_plan_free(old);
    char *yaml = must(quench_recipe_yaml(draft_setup(draft)->recipe));
    draft->modified = strcmp(yaml, draft->saved_yaml) != 0;
    free(yaml);
}

static void keep_revisions(struct draft *draft, int count)
{
    while (draft->count > count) {
        struct revision *last = &draft->revisions[--draft->count];
        setup_free(&last->setup);
        free(last->what);
    }
}

static void add_revision(struct draft *draft, struct setup setup, const char *what)
{
    draft->revisions =
        must(reallocarray(draft->revisions, draft->count + 1, sizeof *draft->revisions));
    draft->current = draft->count++;
    draft->revisions[draft->current] = (struct revision){setup, must(strdup(what))};
}

void draft_start(struct draft *draft, struct setup setup, const char *path)
{
    *draft = (struct draft){0};
    add_revision(draft, setup, "");
    follow_text(draft);
    draft_mark_saved(draft, path);
}

void draft_commit(struct draft *draft, struct setup setup, const char *what)
{
    keep_revisions(draft, draft->current + 1);
    add_revision(draft, setup, what);
    text_replace(&draft->change, what);
    replan(draft);
}

void draft_try(struct draft *draft, struct setup setup)
{
    struct quench_error error;
    draft_end_trial(draft);
    draft->trial = setup;
    draft->trial_plan = plan_of(draft, &setup, &error);
}

void draft_end_trial(struct draft *draft)
{
    quench_plan_free(draft->trial_plan);
    draft->trial_plan = NULL;
    setup_free(&draft->trial);
}

void draft_free(struct draft *draft)
{
    draft_end_trial(draft);
    keep_revisions(draft, 0);
    quench_plan_free(draft->plan);
    quench_probe_free(draft->probe);
    free(draft->revisions);
    free(draft->change);
    free(draft->text_settings);
    free(draft->text_fault);
    free(draft->path);
    free(draft->saved_yaml);
}

void draft_set_count(struct draft *draft, struct quench_token_count count, const char *fault)
{
    draft->counted = true;
    draft->tokens = count;
    text_replace(&draft->text_fault, fault);
    draft->new_warning = NULL;
    quench_plan_free(draft->plan);
    draft->plan = plan_of(draft, draft_setup(draft), &draft->problem);
    if (draft->trial_plan)
        draft_try(draft, setup_copy(&draft->trial));
}

void draft_set_probe(struct draft *draft, struct quench_probe *probe)
{
    quench_probe_free(draft->probe);
    draft->probe = probe;
    draft->before.kl = NAN;
}

void draft_set_model(struct draft *draft, const struct quench_model *model)
{
    draft->model = model;
    draft->counted = false;
    draft_set_probe(draft, NULL);
    text_replace(&draft->change, NULL);
    replan(draft);
}

bool draft_travel(struct draft *draft, int direction)
{
    int target = draft->current + direction;
    if (target < 0 || target >= draft->count)
        return false;
    free(draft->change);
    draft->change = must_format("%s %s", direction < 0 ? "undid" : "redid",
                                draft->revisions[larger(target, draft->current)].what);
    draft->current = target;
    replan(draft);
    return true;
}

void draft_mark_saved(struct draft *draft, const char *path)
{
    text_replace(&draft->path, path);
    free(draft->saved_yaml);
    draft->saved_yaml = must(quench_recipe_yaml(draft_setup(draft)->recipe));
    draft->modified = false;
}
