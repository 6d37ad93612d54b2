#include "ui/app.h"

#include <stdarg.h>

void app_say(struct app *app, enum style style, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(app->message, sizeof app->message, format, values);
    va_end(values);
    app->message_style = style;
    if (style != STYLE_PLAIN)
        text_list_add(&app->log, must(strdup(app->message)));
}

bool app_check(struct app *app, enum quench_status status, const struct quench_error *error)
{
    if (status != QUENCH_OK)
        app_say(app, STYLE_BAD, "✗ %s", error->message);
    return status == QUENCH_OK;
}

void app_log_command(struct app *app, char *command)
{
    text_list_add(&app->log, must_format("$ %s", command));
    free(command);
}

bool runner_holds(const struct app *app, int64_t run)
{
    const struct runner *runner = &app->runner;
    return runner->job && !runner->current.evaluation && runner->current.run == run;
}

void app_show(struct app *app, enum view_id view)
{
    app->view = view;
    if (view < TAB_COUNT)
        app->tab = view;
    if (VIEWS[view]->enter)
        VIEWS[view]->enter(app);
}

void app_add_hotspot(struct app *app, struct canvas canvas, action_function *act, int number)
{
    struct rect area = {canvas.area.x, canvas.top, canvas.area.width, canvas.bottom - canvas.top};
    if (app->hotspot_count < MOST_HOTSPOTS)
        app->hotspots[app->hotspot_count++] = (struct hotspot){area, act, number};
}
