/* The calibration samples as the model will see them, one at a time. */
#include <inttypes.h>

#include "ui/app.h"

struct pen {
    struct canvas page;
    int x, y;
};

static void write_piece(struct pen *pen, enum style style, const char *text)
{
    if (pen->x > 0 && pen->x + canvas_text_width(text) > pen->page.area.width)
        *pen = (struct pen){pen->page, 0, pen->y + 1};
    if (canvas_shows(pen->page, pen->y))
        canvas_put(pen->page, pen->x, pen->y, style, text);
    pen->x += canvas_text_width(text);
}

/* With line ends and tabs spelled out. */
static void spell(char *spelled, size_t size, const char *text)
{
    size_t length = 0;
    for (; *text && length + 3 < size; text++) {
        const char *escape = *text == '\n'   ? "\\n"
                             : *text == '\t' ? "\\t"
                             : *text == '\r' ? "\\r"
                                             : NULL;
        memcpy(spelled + length, escape ? escape : text, escape ? 2 : 1);
        length += escape ? 2 : 1;
    }
    spelled[length] = '\0';
}

/* Neighbours differ in style, so that their boundary shows. */
static int draw_tokens(struct pen pen, const struct quench_sample *sample, bool ids)
{
    bool spelled = false;
    for (int64_t i = 0; i < sample->token_count; i++)
        spelled |= sample->tokens[i].text[0] != '\0';
    for (int64_t i = 0; i < sample->token_count; i++) {
        const struct quench_token *token = &sample->tokens[i];
        char text[512], piece[540];
        spell(text, sizeof text, token->text);
        if (ids || !spelled)
            SET_TEXT(piece, "%" PRId32 "%s%s%s ", token->id, spelled ? "[" : "", text,
                     spelled ? "]" : "");
        else
            SET_TEXT(piece, "%s", text);
        write_piece(&pen, token->special ? STYLE_BADGE : i % 2 ? STYLE_ACCENT : STYLE_PLAIN, piece);
        if (strchr(token->text, '\n'))
            pen = (struct pen){pen.page, 0, pen.y + 1};
    }
    return pen.y + (pen.x > 0);
}

static int draw_facts(const struct preview *preview, struct canvas page)
{
    const struct quench_preview *result = preview->result;
    const char *sources = quench_recipe_get(preview->recipe, "calib");
    int y = 0;
    for (const char *at = sources ? sources : "the bundled text", *end; *at;
         at = end + (*end != '\0')) {
        end = at + strcspn(at, "\n");
        y = canvas_fact(page, y, y ? "" : "Text", "%.*s", (int)(end - at), at);
    }
    y = canvas_fact(page, y, "Samples",
                    "%" PRId64 ", of %" PRId64 " to %" PRId64 " tokens; %" PRId64 " in all",
                    result->count, result->shortest, result->longest, result->tokens);
    for (int i = 0; i < result->note_count; i++) {
        canvas_put(page, 0, y, STYLE_WARNING, "!");
        y = canvas_wrap(page, 2, y, STYLE_WARNING, result->notes[i].text);
    }
    return y;
}

static void draw_result(struct app *app, struct canvas canvas)
{
    const struct preview *preview = &app->preview;
    const struct quench_sample *sample = &preview->result->samples[preview->sample];
    struct canvas page = page_begin(app, canvas);
    int y = draw_facts(preview, page);
    y = canvas_heading(
        page, y + 1,
        words_of("Sample %d: %s", preview->sample + 1, words_plural(sample->length, "token").text)
            .text);
    y = draw_tokens((struct pen){page, 0, y}, sample, preview->shows_ids);
    if (sample->token_count < sample->length)
        canvas_print(page, 0, y++, STYLE_FAINT, "and %" PRId64 " more",
                     sample->length - sample->token_count);
    page_end(app, canvas, y);
}

static void draw(struct app *app, struct canvas canvas)
{
    const struct preview *preview = &app->preview;
    preview_refresh(app);
    if (preview->task.active) {
        struct task_progress progress = task_read_progress(&preview->task);
        char advice[256];
        SET_TEXT(advice, "%s%s%sEsc stops that.", progress.what,
                 progress.total
                     ? words_of(", %d%%", (int)(100 * progress.done / progress.total)).text
                     : "",
                 progress.what[0] ? ". " : "");
        canvas_notice(canvas, "Reading the calibration text", advice);
    } else if (preview->result) {
        draw_result(app, canvas);
    } else {
        struct canvas page = page_begin(app, canvas);
        int y = canvas_heading(page, 0, "The calibration text cannot be used");
        y = canvas_wrap(page, 0, y, STYLE_BAD, preview->task.error.message);
        page_end(app, canvas,
                 canvas_wrap(page, 0, y + 1, STYLE_FAINT,
                             "S changes a setting, and u undoes the last change."));
    }
}

/* The files may have changed since the last visit. */
static void enter(struct app *app)
{
    preview_forget(&app->preview);
    view_start_at_top(app);
}

static void go_back(struct app *app)
{
    preview_forget(&app->preview);
    view_leave(app);
}

const struct view TOKENS_VIEW = {
    .title = "Tokens",
    .footer = "next-sample previous-sample ids add-text set",
    .draw = draw,
    .needs_model = true,
    .enter = enter,
    .back = go_back,
};
