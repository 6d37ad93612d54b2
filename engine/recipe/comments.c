#include "engine/recipe/comments.h"

#include <stdlib.h>
#include <string.h>

#include "engine/recipe/encoding.h"

struct walk {
    const char *at;
    struct text_mark position;
    bool line_used; /* by more than blanks */
    bool failed;
};

static bool is_before(const struct walk *walk, struct text_mark position)
{
    return *walk->at &&
           (walk->position.line < position.line ||
            (walk->position.line == position.line && walk->position.column < position.column));
}

static void step(struct walk *walk)
{
    if (*walk->at == '\n') {
        walk->position = (struct text_mark){walk->position.line + 1, 0};
        walk->line_used = false;
    } else {
        walk->position.column++;
        walk->line_used |= *walk->at != ' ' && *walk->at != '\t';
    }
    do
        walk->at++;
    while ((*walk->at & 0xc0) == 0x80);
}

static struct comments *owner_of(struct quench_recipe *recipe, const struct span *span)
{
    if (span->rule < 0)
        return &recipe->entries[span->key].comments;
    return &recipe->rules[span->rule + (span->key == KEY_RULES ? recipe->ignore_count : 0)]
                .comments;
}

/* Adds what was gathered to *text, after `joint` if there is some already. */
static void store(struct walk *walk, char **text, const char *joint, struct builder *gathered)
{
    if (gathered->length && !gathered->failed) {
        char *joined =
            string_format("%s%s%s", *text ? *text : "", *text ? joint : "", gathered->text);
        walk->failed |= !joined;
        free(*text);
        *text = joined;
    }
    walk->failed |= gathered->failed;
    free(gathered->text);
}

/* Moves to the end of the line. */
static void gather_comment(struct walk *walk, struct builder *gathered)
{
    const char *start = walk->at;
    int64_t length = (int64_t)strcspn(start, "\n");
    while (walk->at < start + length)
        step(walk);
    while (start[length - 1] == ' ' || start[length - 1] == '\t')
        length--;
    builder_append(gathered, start, length);
}

/*
 * Between two scalars there is only punctuation, so every "#" opens a comment. One on the first
 * scalar's line goes beside it; the others go above the second.
 */
static void read_gap(struct walk *walk, struct text_mark end, char **beside, char **above)
{
    struct builder same_line = {0}, lines = {0};
    int64_t first_line = walk->position.line;
    while (is_before(walk, end)) {
        if (*walk->at != '#') {
            if (*walk->at == '\n' && !walk->line_used)
                builder_append(&lines, "\n", 1);
            step(walk);
        } else if (beside && walk->line_used && walk->position.line == first_line) {
            gather_comment(walk, &same_line);
        } else {
            gather_comment(walk, &lines);
            builder_append(&lines, "\n", 1);
        }
    }
    store(walk, above, "", &lines);
    store(walk, beside ? beside : above, "  ", &same_line);
}

bool comments_attach(struct quench_recipe *recipe, const char *text, const struct span *spans,
                     int64_t span_count)
{
    struct walk walk = {.at = text};
    char **beside = NULL;
    for (int64_t i = 0; i < span_count; i++) {
        struct comments *owner = owner_of(recipe, &spans[i]);
        read_gap(&walk, spans[i].start, beside, i ? &owner->above : &recipe->heading);
        while (is_before(&walk, spans[i].end))
            step(&walk);
        beside = &owner->beside;
    }
    read_gap(&walk, (struct text_mark){INT64_MAX, 0}, beside,
             span_count ? &recipe->closing : &recipe->heading);
    return !walk.failed;
}

void comment_line_append(struct builder *lines, const char *lead, const char *text)
{
    builder_format(lines, "%s", lead);
    for (const char *start = text; *text; start = text) {
        bool held = !encoding_needs_escape(encoding_next(&text));
        builder_append(lines, held ? start : "?", held ? text - start : 1);
    }
    builder_format(lines, "\n");
}
