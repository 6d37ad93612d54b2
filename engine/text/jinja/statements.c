/* Parses a template's text and tags. */
#include <string.h>

#include "engine/base/memory.h"
#include "engine/text/jinja/syntax.h"

#define SPACE " \t\n\v\f"

static struct syntax *parse_body(struct parser *parser);

/* `closing` is "}}" or "%}". */
static void end_tag(struct parser *parser, const char *closing)
{
    parser->at += strspn(parser->at, SPACE);
    char mark = *parser->at;
    parser->at += (mark == '-' || mark == '+') && string_starts_with(parser->at + 1, closing);
    parser_expect(parser, closing);
    if (mark == '-')
        parser->at += strspn(parser->at, SPACE);
    else if (mark == '%')
        parser->at += *parser->at == '\n';
}

static void skip_comment(struct parser *parser)
{
    const char *end = strstr(parser->at, "#}");
    if (!end) {
        parser_fail(parser, "the comment's end");
        return;
    }
    parser->at = end + 2;
    parser->at +=
        end[-1] == '-' ? strspn(parser->at, SPACE) : end[-1] != '+' && *parser->at == '\n';
}

/* The text up to the first tag from `tag` on, less the white space that it takes. NULL if none. */
static struct syntax *parse_text(struct parser *parser, const char *tag)
{
    const char *start = parser->at;
    while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
        tag++;
    const char *end = tag, *blank = !*tag ? "" : tag[2] == '-' ? SPACE : " \t";
    while (end > start && strchr(blank, end[-1]))
        end--;
    bool starts_line = end == parser->source || end[-1] == '\n';
    if (*tag && tag[2] != '-' && (tag[1] == '{' || tag[2] == '+' || !starts_line))
        end = tag;
    parser->at = tag;
    if (end == start)
        return NULL;
    struct syntax *print = parser_make(parser, SYNTAX_PRINT, "");
    print->parts[0] = parser_constant(parser, json_stringn_nocheck(start, (size_t)(end - start)));
    return print;
}

/* The rest of an opening tag, the statements, and the start of the tag that ends them. */
static struct syntax *parse_block(struct parser *parser)
{
    end_tag(parser, "%}");
    return parse_body(parser);
}

static struct syntax *parse_if(struct parser *parser)
{
    struct syntax *first = NULL, **otherwise = &first;
    do {
        struct syntax *node = *otherwise = parser_make(parser, SYNTAX_IF, "");
        node->parts[0] = parse_expression(parser);
        node->parts[1] = parse_block(parser);
        otherwise = &node->parts[2];
    } while (parser_takes(parser, "elif"));
    if (parser_takes(parser, "else"))
        *otherwise = parse_block(parser);
    parser_expect(parser, "endif");
    return first;
}

static struct syntax *parse_targets(struct parser *parser)
{
    bool bracketed = parser_takes(parser, "(");
    struct syntax *first = parser_name(parser, SYNTAX_VARIABLE);
    for (struct syntax *last = first; parser_takes(parser, ",");)
        last = last->next = parser_name(parser, SYNTAX_VARIABLE);
    if (bracketed)
        parser_expect(parser, ")");
    return first;
}

static struct syntax *parse_for(struct parser *parser)
{
    struct syntax *node = parser_make(parser, SYNTAX_FOR, "");
    node->parts[0] = parse_targets(parser);
    parser_expect(parser, "in");
    node->parts[1] = parse_unconditional(parser);
    if (parser_takes(parser, "if"))
        node->parts[2] = parse_expression(parser);
    node->parts[3] = parse_block(parser);
    if (parser_takes(parser, "else"))
        node->parts[4] = parse_block(parser);
    parser_expect(parser, "endfor");
    return node;
}

/* A block's output, through any filters in its opening tag. */
static struct syntax *parse_capture(struct parser *parser, const char *closing, bool bare)
{
    struct syntax *node = parser_make(parser, SYNTAX_CAPTURE, "");
    struct syntax *filtered = parse_filters(parser, node, bare);
    node->parts[0] = parse_block(parser);
    parser_expect(parser, closing);
    return filtered;
}

static struct syntax *parse_set(struct parser *parser)
{
    struct syntax *targets = parse_targets(parser);
    struct syntax *node = parser_takes(parser, ".") ? parser_name(parser, SYNTAX_SET)
                                                    : parser_make(parser, SYNTAX_SET, "");
    node->parts[0] = targets;
    if (!parser_takes(parser, "=")) {
        node->parts[1] = parse_capture(parser, "endset", false);
        return node;
    }
    struct syntax *last = node->parts[1] = parse_expression(parser);
    while (parser_takes(parser, ","))
        last = last->next = parse_expression(parser);
    if (last != node->parts[1]) {
        struct syntax *tuple = parser_make(parser, SYNTAX_LIST, "");
        tuple->parts[0] = node->parts[1];
        node->parts[1] = tuple;
    }
    return node;
}

static struct syntax *parse_macro(struct parser *parser)
{
    struct syntax *node = parser_name(parser, SYNTAX_MACRO), **end = &node->parts[0];
    parser_expect(parser, "(");
    while (!parser_takes(parser, ")") && parser->status == QUENCH_OK) {
        struct syntax *parameter = *end = parser_name(parser, SYNTAX_NAMED);
        if (parser_takes(parser, "="))
            parameter->parts[0] = parse_expression(parser);
        end = &parameter->next;
        parser_takes(parser, ",");
    }
    node->parts[1] = parse_capture(parser, "endmacro", false);
    node->parts[3] = parser_constant(parser, json_integer(1));
    node->parts[2] = parser->jinja->macros;
    return parser->jinja->macros = node;
}

static struct syntax *parse_raw(struct parser *parser)
{
    bool trimmed = parser->at[strspn(parser->at, SPACE)] == '%';
    end_tag(parser, "%}");
    parser->at -= trimmed && parser->at[-1] == '\n'; /* trim_blocks does not act here */
    const char *tag = parser->at;
    for (; (tag = strstr(tag, "{%")); tag += 2)
        if (string_starts_with(tag + 2 + strspn(tag + 2, "-+" SPACE), "endraw"))
            break;
    struct syntax *text = parse_text(parser, tag ? tag : strchr(parser->at, 0));
    parser->at += strspn(parser->at, "{%-+");
    parser_expect(parser, "endraw");
    return text ? text : parser_make(parser, SYNTAX_PRINT, "");
}

/* NULL at a tag that starts no statement. */
static struct syntax *parse_statement(struct parser *parser)
{
    if (parser_takes(parser, "if"))
        return parse_if(parser);
    if (parser_takes(parser, "for"))
        return parse_for(parser);
    if (parser_takes(parser, "set"))
        return parse_set(parser);
    if (parser_takes(parser, "macro"))
        return parse_macro(parser);
    if (parser_takes(parser, "raw"))
        return parse_raw(parser);
    if (parser_takes(parser, "break"))
        return parser_make(parser, SYNTAX_BREAK, "");
    if (parser_takes(parser, "continue"))
        return parser_make(parser, SYNTAX_CONTINUE, "");
    bool filter = parser_takes(parser, "filter");
    if (!filter &&
        !parser_takes(parser, "generation")) /* transformers' mark on the assistant's words */
        return NULL;
    struct syntax *print = parser_make(parser, SYNTAX_PRINT, "");
    print->parts[0] = parse_capture(parser, filter ? "endfilter" : "endgeneration", filter);
    return print;
}

/* Stops at the end, or inside a tag such as "endif". */
static struct syntax *parse_body(struct parser *parser)
{
    struct syntax *first = NULL, **end = &first;
    for (bool more = parser_descend(parser); more;) {
        struct syntax *node = parse_text(parser, parser->at);
        if (!node && !*parser->at)
            break;
        if (!node) {
            char kind = parser->at[1];
            parser->at += 2 + (parser->at[2] == '-' || parser->at[2] == '+');
            if (kind == '#') {
                skip_comment(parser);
            } else if (kind == '{') {
                node = parser_make(parser, SYNTAX_PRINT, "");
                node->parts[0] = parse_expression(parser);
                end_tag(parser, "}}");
            } else if ((node = parse_statement(parser))) {
                end_tag(parser, "%}");
            } else {
                more = false;
            }
        }
        if (node) {
            *end = node;
            end = &node->next;
        }
    }
    parser->depth--;
    return first;
}

/* As Jinja reads it: every line ends in "\n", but for the last. */
static char *with_plain_line_ends(const char *source)
{
    struct builder text = {0};
    for (; *source; source++) {
        source += source[0] == '\r' && source[1] == '\n';
        bool ends_line = *source == '\r' || *source == '\n';
        builder_append(&text, ends_line ? "\n" : source, !ends_line || source[1]);
    }
    return builder_finish(&text);
}

enum quench_status jinja_parse(const char *source, struct jinja **result,
                               struct quench_error *error)
{
    if (strlen(source) > JINJA_LONGEST_SOURCE)
        return FAIL_INPUT(error, "it is over 256 KiB long");
    char *text = with_plain_line_ends(source);
    struct parser parser = {.jinja = NEW(struct jinja, 1),
                            .source = text,
                            .at = text,
                            .counted = text,
                            .line = 1,
                            .error = error};
    if (text && parser.jinja) {
        parser.jinja->body = parse_body(&parser);
        if (*parser.at)
            parser_fail(&parser, "if, for, set or macro");
    } else {
        parser.status = FAIL_MEMORY(error);
    }
    free(text);
    if (parser.status == QUENCH_OK)
        *result = parser.jinja;
    else
        jinja_free(parser.jinja);
    return parser.status;
}

void jinja_free(struct jinja *jinja)
{
    for (struct syntax *node = jinja ? jinja->newest : NULL, *older; node; node = older) {
        older = node->older;
        json_decref(node->constant);
        free(node);
    }
    free(jinja);
}
