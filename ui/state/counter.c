#include "ui/state/counter.h"

static enum quench_status count_tokens(void *data, const struct quench_observer *observer,
                                       struct quench_error *error)
{
    struct counter *counter = data;
    struct quench_plan *plan = NULL;
    counter->count = (struct quench_token_count){0};
    enum quench_status status =
        quench_plan_make_for(counter->model, counter->recipe, counter->count,
                             &(struct quench_resources){.device = "cpu"}, NULL, &plan, error);
    if (status == QUENCH_OK)
        status = quench_plan_count_tokens(plan, observer, &counter->count, error);
    quench_plan_free(plan);
    return status;
}

static bool is_wanted(const struct draft *draft)
{
    struct quench_error refusal;
    return draft->plan && !draft->counted && quench_plan_summary(draft->plan)->calibrated &&
           quench_plan_check(draft->plan, &refusal) != QUENCH_BAD_INPUT;
}

bool counter_collect(struct counter *counter, struct draft *draft, bool may_start)
{
    if (counter->task.active && strcmp(counter->subject, draft->text_settings) != 0)
        task_cancel(&counter->task);
    bool counted = task_collect(&counter->task) && !counter->task.cancelled;
    if (counted)
        draft_set_count(draft, counter->count,
                        counter->task.status == QUENCH_OK ? NULL : counter->task.error.message);
    if (may_start && !counter->task.active && is_wanted(draft)) {
        counter_stop(counter);
        counter->model = draft->model;
        counter->recipe = must(quench_recipe_copy(draft_setup(draft)->recipe));
        counter->subject = must(strdup(draft->text_settings));
        task_start(&counter->task, count_tokens, counter);
    }
    return counted;
}

void counter_stop(struct counter *counter)
{
    task_cancel(&counter->task);
    task_wait(&counter->task);
    quench_recipe_free(counter->recipe);
    free(counter->subject);
    *counter = (struct counter){0};
}
