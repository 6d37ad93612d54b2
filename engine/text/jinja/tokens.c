/* The parser's small steps. */
#include <ctype.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/text/jinja/syntax.h"

enum { DEEPEST = 200, MOST_NODES = 12000 };

static int present_line(struct parser *parser)
{
    for (; parser->counted < parser->at; parser->counted++)
        parser->line += *parser->counted == '\n';
    return parser->line;
}

static void stop(struct parser *parser, enum quench_status status)
{
    parser->status = status;
    parser->at += strlen(parser->at);
}

void parser_fail(struct parser *parser, const char *expected)
{
    if (parser->status == QUENCH_OK)
        stop(parser, FAIL_INPUT(parser->error, "line %d: expected %s%s%.*s%s", present_line(parser),
                                expected, *parser->at ? " at '" : " before the end",
                                (int)min64(24, (int64_t)strcspn(parser->at, "\n")), parser->at,
                                *parser->at ? "'" : ""));
}

struct syntax *parser_make(struct parser *parser, enum syntax_kind kind, const char *name)
{
    if (++parser->count > MOST_NODES)
        parser_fail(parser, "at most 12000 names, values and operators");
    struct syntax *node = parser->status == QUENCH_OK ? NEW(struct syntax, 1) : &parser->spare;
    if (!node)
        stop(parser, FAIL_MEMORY(parser->error));
    if (!node || node == &parser->spare)
        return &parser->spare;
    *node =
        (struct syntax){.kind = kind, .line = present_line(parser), .older = parser->jinja->newest};
    snprintf(node->name, sizeof node->name, "%s", name);
    return parser->jinja->newest = node;
}

struct syntax *parser_constant(struct parser *parser, json_t *value)
{
    if (!value && parser->status == QUENCH_OK)
        stop(parser, FAIL_MEMORY(parser->error));
    struct syntax *node = parser_make(parser, SYNTAX_CONSTANT, "");
    if (parser->status == QUENCH_OK)
        node->constant = value;
    else
        json_decref(value);
    return node;
}

bool parser_descend(struct parser *parser)
{
    if (++parser->depth > DEEPEST)
        parser_fail(parser, "at most 200 levels of nesting");
    return parser->status == QUENCH_OK;
}

static size_t word_length(const char *text)
{
    size_t length = 0;
    while (isascii(text[length]) && (isalnum((unsigned char)text[length]) || text[length] == '_'))
        length++;
    return length;
}

bool parser_takes(struct parser *parser, const char *token)
{
    /* Signs that start with another. "}}" is not one, as it may end two dictionaries. */
    static const char *const longer[] = {"-%}", "+%}", "-}}", "%}", "==", "//", "**", "<=", ">="};
    parser->at += strspn(parser->at, " \t\n");
    size_t length = strlen(token);
    if (strncmp(parser->at, token, length) != 0 || word_length(parser->at) > length)
        return false;
    for (int i = 0; length == 1 && i < COUNT_OF(longer); i++)
        if (string_starts_with(parser->at, longer[i]))
            return false;
    parser->at += length;
    return true;
}

void parser_expect(struct parser *parser, const char *token)
{
    char quoted[32];
    snprintf(quoted, sizeof quoted, "'%s'", token);
    if (!parser_takes(parser, token))
        parser_fail(parser, quoted);
}

struct syntax *parser_name(struct parser *parser, enum syntax_kind kind)
{
    char name[sizeof parser->spare.name] = "";
    parser->at += strspn(parser->at, " \t\n");
    size_t length = word_length(parser->at);
    if (length == 0 || length >= sizeof name) {
        parser_fail(parser, "a name or a value");
    } else {
        memcpy(name, parser->at, length);
        parser->at += length;
    }
    return parser_make(parser, kind, name);
}
