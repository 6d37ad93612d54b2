#include "ui/state/preview.h"

#include "ui/app.h"

/* It opens the model again, since that may close meanwhile, and may still lack its tokenizer. */
static enum quench_status read_samples(void *data, const struct quench_observer *observer,
                                       struct quench_error *error)
{
    struct preview *preview = data;
    struct quench_model *model;
    enum quench_status status =
        quench_model_open(preview->model, QUENCH_FETCH_TOKENIZER, observer, &model, error);
    if (status != QUENCH_OK)
        return status;
    status = quench_preview_make(model, preview->recipe, observer, &preview->result, error);
    quench_model_close(model);
    return status;
}

void preview_refresh(struct app *app)
{
    struct preview *preview = &app->preview;
    const struct quench_recipe *recipe = draft_setup(&app->draft)->recipe;
    const char *model = quench_model_info(app->loader.model)->source;
    char *subject = must_format("%s%s", model, app->draft.text_settings);
    bool stale = !preview->subject || strcmp(subject, preview->subject) != 0;
    task_collect(&preview->task);
    if (stale && preview->task.active) {
        preview_forget(preview);
    } else if (stale) {
        quench_preview_free(preview->result);
        quench_recipe_free(preview->recipe);
        preview->result = NULL;
        preview->recipe = must(quench_recipe_copy(recipe));
        preview->sample = 0;
        text_replace(&preview->model, model);
        text_replace(&preview->subject, subject);
        task_start(&preview->task, read_samples, preview);
    }
    free(subject);
}

void preview_forget(struct preview *preview)
{
    task_cancel(&preview->task);
    text_replace(&preview->subject, NULL);
}

void preview_close(struct preview *preview)
{
    preview_forget(preview);
    task_wait(&preview->task);
    quench_preview_free(preview->result);
    quench_recipe_free(preview->recipe);
    free(preview->model);
}
