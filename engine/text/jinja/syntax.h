/* A template's tree, and the state of the parser that builds it. */
#ifndef QUENCH_TEXT_JINJA_SYNTAX_H
#define QUENCH_TEXT_JINJA_SYNTAX_H

#include "engine/text/jinja/jinja.h"

/* The comments give `name`, then the parts. A list is linked by `next`. */
enum syntax_kind {
    SYNTAX_CONSTANT,
    SYNTAX_VARIABLE, /* name */
    SYNTAX_LIST,     /* items */
    SYNTAX_DICT,     /* keys and values in turn */
    SYNTAX_ITEM,     /* container, key */
    SYNTAX_SLICE,    /* container, start, stop, step */
    SYNTAX_OPERATOR, /* name; left, right */
    SYNTAX_CHOICE,   /* condition, if true, if false */
    SYNTAX_CALL,     /* name; nothing, arguments */
    SYNTAX_METHOD,   /* name; subject, arguments */
    SYNTAX_FILTER,   /* the same */
    SYNTAX_TEST,     /* the same */
    SYNTAX_NAMED,    /* an argument's or a parameter's name; its value */
    SYNTAX_CAPTURE,  /* statements, whose output is the value */

    SYNTAX_PRINT, /* value */
    SYNTAX_IF,    /* condition, statements, else */
    SYNTAX_FOR,   /* targets, items, condition, statements, else */
    SYNTAX_SET,   /* a namespace's member, or no name; targets, value */
    SYNTAX_MACRO, /* name; parameters, statements, the macro before it, the value of its name */
    SYNTAX_BREAK,
    SYNTAX_CONTINUE,
};

struct syntax {
    enum syntax_kind kind;
    int line;
    char name[64];
    json_t *constant;
    struct syntax *parts[5], *next;
    struct syntax *older; /* all are in one list, to be freed */
};

struct jinja {
    struct syntax *body, *macros, *newest;
};

/* After a failure it stands at the end of the source, and makes only `spare`. */
struct parser {
    struct jinja *jinja;
    const char *source, *at;
    const char *counted; /* `line` is that of this place */
    int line, depth, count;
    struct syntax spare;
    enum quench_status status;
    struct quench_error *error;
};

void parser_fail(struct parser *parser, const char *expected);
struct syntax *parser_make(struct parser *parser, enum syntax_kind kind, const char *name);
/* Takes the value over; NULL means that memory ran out. */
struct syntax *parser_constant(struct parser *parser, json_t *value);
/* Counts a level of nesting, and gives whether to go on. Lower parser->depth afterwards. */
bool parser_descend(struct parser *parser);

/* These skip white space first. A word or sign is taken only if it is whole. */
bool parser_takes(struct parser *parser, const char *token);
void parser_expect(struct parser *parser, const char *token);
struct syntax *parser_name(struct parser *parser, enum syntax_kind kind);

struct syntax *parse_expression(struct parser *parser);
/* The same without a trailing "if". */
struct syntax *parse_unconditional(struct parser *parser);
/* Any filters and tests that follow. With `bare`, the first is a filter without its bar. */
struct syntax *parse_filters(struct parser *parser, struct syntax *subject, bool bare);

#endif
