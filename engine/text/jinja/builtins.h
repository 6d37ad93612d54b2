/* The functions, methods, filters and tests that a template may call. */
#ifndef QUENCH_TEXT_JINJA_BUILTINS_H
#define QUENCH_TEXT_JINJA_BUILTINS_H

#include "engine/text/jinja/syntax.h"
#include "engine/text/jinja/values.h"

struct invocation {
    struct rendering *rendering;
    const char *name;
    json_t *subject;
    json_t *placed, *named; /* a list and an object */
    size_t first;           /* of `placed` to count as an argument */
    bool is_filter;
};

typedef json_t *builtin(const struct invocation *call);

/* `kind` is SYNTAX_CALL, SYNTAX_METHOD, SYNTAX_FILTER or SYNTAX_TEST. */
json_t *builtin_call(enum syntax_kind kind, const struct invocation *call);
bool builtin_is_function(const char *name);
bool builtin_is_method(const char *name); /* of dictionaries */
/* NULL if it is given neither at that place nor by that name. */
json_t *builtin_argument(const struct invocation *call, size_t place, const char *name);

/* strings.c. Some have several names, and act by call->name. */
builtin builtin_strip, builtin_split, builtin_has_end, builtin_replace, builtin_change_case,
    builtin_find, builtin_split_lines, builtin_indent, builtin_format_date;

#endif
