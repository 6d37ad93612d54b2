/* Parses expressions, by Jinja's order of precedence. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/numbers.h"
#include "engine/text/jinja/syntax.h"

static struct syntax *join(struct parser *parser, enum syntax_kind kind, const char *name,
                           struct syntax *first, struct syntax *second)
{
    struct syntax *node = parser_make(parser, kind, name);
    node->parts[0] = first;
    node->parts[1] = second;
    return node;
}

static char look(struct parser *parser)
{
    parser->at += strspn(parser->at, " \t\n");
    return *parser->at;
}

static bool is_quote(char sign)
{
    return sign == '\'' || sign == '"';
}

/* ---- Values ---- */

/* After the backslash. Python keeps one that starts no escape. */
static void take_escape(struct parser *parser, struct builder *text)
{
    static const char names[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char sign = *parser->at;
    const char *name = sign ? strchr(names, sign) : NULL;
    int count = sign == 'x' ? 2 : sign == 'u' ? 4 : sign == 'U' ? 8 : 0;
    if (!count) {
        builder_append(text, name ? meanings + (name - names) : "\\", sign != '\n');
        parser->at += name || sign == '\n';
        return;
    }
    char digits[9], *end;
    snprintf(digits, sizeof digits, "%.*s", count, parser->at + 1);
    long code = strtol(digits, &end, 16);
    if (end - digits < count || code < 0 || code > 0x10ffff ||
        !utf8proc_codepoint_valid((int32_t)code)) {
        parser_fail(parser, "a character's code");
        return;
    }
    uint8_t bytes[4];
    builder_append(text, bytes, utf8proc_encode_char((int32_t)code, bytes));
    parser->at += 1 + count;
}

/* Strings that follow each other are one. */
static struct syntax *parse_string(struct parser *parser)
{
    struct builder text = {0};
    while (is_quote(look(parser))) {
        char quote = *parser->at++;
        while (*parser->at && *parser->at != quote) {
            if (*parser->at++ == '\\')
                take_escape(parser, &text);
            else
                builder_append(&text, parser->at - 1, 1);
        }
        if (*parser->at)
            parser->at++;
        else
            parser_fail(parser, "a closing quote");
    }
    json_t *value = text.failed
                        ? NULL
                        : json_stringn_nocheck(text.length ? text.text : "", (size_t)text.length);
    free(text.text);
    return parser_constant(parser, value);
}

static struct syntax *parse_number(struct parser *parser, bool whole)
{
    char *end;
    long long integer = strtoll(parser->at, &end, 10);
    bool real =
        !whole && (end[0] == '.' ? isdigit((unsigned char)end[1]) : end[0] == 'e' && end[1] != 'l');
    json_t *value = real ? json_real(fmin(strtod(parser->at, &end), 1e300)) : json_integer(integer);
    parser->at = end;
    return parser_constant(parser, value);
}

static struct syntax *parse_argument(struct parser *parser)
{
    struct syntax *node = parse_expression(parser);
    if (node->kind == SYNTAX_VARIABLE && parser_takes(parser, "=")) {
        node->kind = SYNTAX_NAMED;
        node->parts[0] = parse_expression(parser);
    }
    return node;
}

static struct syntax *parse_pair(struct parser *parser)
{
    struct syntax *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static struct syntax *parse_items(struct parser *parser,
                                  struct syntax *(*parse)(struct parser *parser),
                                  const char *closing)
{
    struct syntax *first = NULL, **end = &first;
    while (!parser_takes(parser, closing) && parser->status == QUENCH_OK) {
        *end = parse(parser);
        end = parse == parse_pair ? &(*end)->next->next : &(*end)->next;
        if (!parser_takes(parser, ",")) {
            parser_expect(parser, closing);
            break;
        }
    }
    return first;
}

/* A tuple is a list. */
static struct syntax *parse_parenthesized(struct parser *parser)
{
    if (parser_takes(parser, ")"))
        return parser_make(parser, SYNTAX_LIST, "");
    struct syntax *first = parse_expression(parser);
    if (parser_takes(parser, ",")) {
        first->next = parse_items(parser, parse_expression, ")");
        return join(parser, SYNTAX_LIST, "", first, NULL);
    }
    parser_expect(parser, ")");
    return first;
}

static struct syntax *parse_primary(struct parser *parser)
{
    if (is_quote(look(parser)))
        return parse_string(parser);
    if (isdigit((unsigned char)look(parser)))
        return parse_number(parser, false);
    if (parser_takes(parser, "("))
        return parse_parenthesized(parser);
    if (parser_takes(parser, "["))
        return join(parser, SYNTAX_LIST, "", parse_items(parser, parse_expression, "]"), NULL);
    if (parser_takes(parser, "{"))
        return join(parser, SYNTAX_DICT, "", parse_items(parser, parse_pair, "}"), NULL);
    if (parser_takes(parser, "true") || parser_takes(parser, "True"))
        return parser_constant(parser, json_true());
    if (parser_takes(parser, "false") || parser_takes(parser, "False"))
        return parser_constant(parser, json_false());
    if (parser_takes(parser, "none") || parser_takes(parser, "None"))
        return parser_constant(parser, json_null());
    struct syntax *node = parser_name(parser, SYNTAX_VARIABLE);
    if (parser_takes(parser, "(")) {
        node->kind = SYNTAX_CALL;
        node->parts[1] = parse_items(parser, parse_argument, ")");
    }
    return node;
}

/* ---- What follows a value ---- */

static struct syntax *parse_member(struct parser *parser, struct syntax *subject)
{
    if (isdigit((unsigned char)look(parser)))
        return join(parser, SYNTAX_ITEM, "", subject, parse_number(parser, true));
    struct syntax *node = parser_name(parser, SYNTAX_METHOD);
    node->parts[0] = subject;
    if (parser_takes(parser, "(")) {
        node->parts[1] = parse_items(parser, parse_argument, ")");
    } else {
        node->kind = SYNTAX_ITEM;
        node->parts[1] = parser_constant(parser, json_string_nocheck(node->name));
    }
    return node;
}

static struct syntax *parse_subscript(struct parser *parser, struct syntax *subject)
{
    struct syntax *node = join(parser, SYNTAX_ITEM, "", subject, NULL);
    for (int part = 1;; part++) {
        if (look(parser) != ':' && (part == 1 || look(parser) != ']'))
            node->parts[part] = parse_expression(parser);
        if (part == 3 || !parser_takes(parser, ":"))
            break;
        node->kind = SYNTAX_SLICE;
    }
    parser_expect(parser, "]");
    return node;
}

static struct syntax *parse_postfix(struct parser *parser)
{
    struct syntax *node = parse_primary(parser);
    for (;;) {
        if (parser_takes(parser, "."))
            node = parse_member(parser, node);
        else if (parser_takes(parser, "["))
            node = parse_subscript(parser, node);
        else
            return node;
    }
}

/* A test may take one argument without brackets. */
static bool argument_follows(struct parser *parser)
{
    static const char *const keywords[] = {"and", "or", "if", "else", "is", "in", "not"};
    char first = look(parser);
    const char *start = parser->at;
    bool follows = isalnum((unsigned char)first) || is_quote(first) || first == '[';
    for (int i = 0; i < COUNT_OF(keywords); i++)
        follows &= !parser_takes(parser, keywords[i]);
    parser->at = start;
    return follows;
}

struct syntax *parse_filters(struct parser *parser, struct syntax *subject, bool bare)
{
    struct syntax *node = subject;
    for (bool test = false;
         bare || (test = parser_takes(parser, "is")) || parser_takes(parser, "|"); bare = false) {
        bool negated = test && parser_takes(parser, "not");
        struct syntax *call = parser_name(parser, test ? SYNTAX_TEST : SYNTAX_FILTER);
        call->parts[0] = node;
        if (parser_takes(parser, "("))
            call->parts[1] = parse_items(parser, parse_argument, ")");
        else if (test && argument_follows(parser))
            call->parts[1] = parse_postfix(parser);
        node = negated ? join(parser, SYNTAX_OPERATOR, "not", call, NULL) : call;
    }
    return node;
}

static struct syntax *parse_filtered(struct parser *parser)
{
    struct syntax *node;
    if (parser_takes(parser, "-"))
        node = join(parser, SYNTAX_OPERATOR, "-", parser_constant(parser, json_integer(0)),
                    parse_postfix(parser));
    else
        node = parse_postfix(parser);
    return parse_filters(parser, node, false);
}

/* ---- Operators ---- */

enum level { OR, AND, NOT, COMPARISON, SUM, JOINING, PRODUCT, POWER, LEVELS };

static const char *take_operator(struct parser *parser, enum level level)
{
    static const char *const operators[LEVELS][9] = {
        [OR] = {"or"},
        [AND] = {"and"},
        [COMPARISON] = {"==", "!=", "<=", ">=", "<", ">", "in", "not"},
        [SUM] = {"+", "-"},
        [JOINING] = {"~"},
        [PRODUCT] = {"*", "//", "/", "%"},
        [POWER] = {"**"}};
    for (const char *const *sign = operators[level]; *sign; sign++)
        if (parser_takes(parser, *sign))
            return *sign;
    return NULL;
}

static struct syntax *parse_level(struct parser *parser, enum level level)
{
    if (level == LEVELS)
        return parse_filtered(parser);
    int negations = 0;
    while (level == NOT && parser_takes(parser, "not"))
        negations++;
    struct syntax *node = parse_level(parser, level + 1);
    struct syntax *left = node;
    for (const char *sign; (sign = take_operator(parser, level));) {
        bool negated = strcmp(sign, "not") == 0;
        if (negated)
            parser_expect(parser, "in");
        struct syntax *right = parse_level(parser, level + 1);
        struct syntax *step = join(parser, SYNTAX_OPERATOR, negated ? "in" : sign, left, right);
        step = negated ? join(parser, SYNTAX_OPERATOR, "not", step, NULL) : step;
        /* a < b < c is a < b and b < c */
        node = left == node ? step : join(parser, SYNTAX_OPERATOR, "and", node, step);
        left = level == COMPARISON ? right : node;
    }
    while (negations-- > 0)
        node = join(parser, SYNTAX_OPERATOR, "not", node, NULL);
    return node;
}

struct syntax *parse_unconditional(struct parser *parser)
{
    struct syntax *node = parser_descend(parser) ? parse_level(parser, OR) : &parser->spare;
    parser->depth--;
    return node;
}

struct syntax *parse_expression(struct parser *parser)
{
    struct syntax *node = parse_unconditional(parser);
    while (parser_takes(parser, "if")) {
        node = join(parser, SYNTAX_CHOICE, "", parse_unconditional(parser), node);
        if (parser_descend(parser) && parser_takes(parser, "else"))
            node->parts[2] = parse_expression(parser);
        parser->depth--;
    }
    return node;
}
