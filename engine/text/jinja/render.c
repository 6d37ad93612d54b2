/* Runs a template's tree. */
#include <string.h>

#include "engine/text/jinja/builtins.h"

enum { DEEPEST = 400 };

/* Each pass of a loop and each call of a macro has variables of its own. */
struct scope {
    json_t *variables;
    const struct scope *outer;
};

struct run {
    struct rendering *rendering;
    const struct jinja *jinja;
    struct builder *output;
    int depth;
};

/* What the rendering held at some moment. */
struct mark {
    size_t count;
    int64_t bytes;
};

enum flow { FLOW_ON, FLOW_CONTINUE, FLOW_BREAK };

static json_t *evaluate(struct run *run, const struct scope *scope, const struct syntax *node);
static enum flow execute(struct run *run, const struct scope *scope, const struct syntax *node);

static struct mark mark_of(const struct rendering *rendering)
{
    return (struct mark){json_array_size(rendering->held), rendering->bytes};
}

static void release_to(struct rendering *rendering, struct mark mark)
{
    for (size_t count = json_array_size(rendering->held); count > mark.count; count--)
        json_array_remove(rendering->held, count - 1);
    rendering->bytes = mark.bytes;
}

static bool descend(struct run *run)
{
    if (++run->depth > DEEPEST)
        value_fail(run->rendering, "it nests over %d deep", DEEPEST);
    return value_spend(run->rendering, 1, 0);
}

/* The innermost that has the name, or NULL. */
static const struct scope *scope_of(const struct scope *scope, const char *name)
{
    while (scope && !json_object_get(scope->variables, name))
        scope = scope->outer;
    return scope;
}

static json_t *look_up(struct run *run, const struct scope *scope, const char *name)
{
    if ((scope = scope_of(scope, name)))
        return value_borrow(run->rendering, json_object_get(scope->variables, name));
    if (strcmp(name, "varargs") == 0 || strcmp(name, "kwargs") == 0)
        return value_lack(run->rendering, name);
    /* Templates ask whether a function exists before they call it. */
    return builtin_is_function(name) ? json_true() : run->rendering->undefined;
}

/* ---- Expressions ---- */

/* `outer` is the scope that the macro was defined in. */
static json_t *call_macro(struct run *run, const struct syntax *macro, const struct scope *outer,
                          const struct invocation *call)
{
    struct scope scope = {value_hold(run->rendering, json_object()), outer};
    size_t place = 0;
    for (const struct syntax *parameter = macro->parts[0]; parameter; parameter = parameter->next) {
        json_t *value = builtin_argument(call, place++, parameter->name);
        value_put(run->rendering, scope.variables, parameter->name,
                  value ? value : evaluate(run, &scope, parameter->parts[0]));
    }
    return evaluate(run, &scope, macro->parts[1]);
}

static json_t *evaluate_call(struct run *run, const struct scope *scope, const struct syntax *node)
{
    struct rendering *rendering = run->rendering;
    struct invocation call = {rendering, node->name,
                              .subject = evaluate(run, scope, node->parts[0]),
                              .is_filter = node->kind == SYNTAX_FILTER};
    for (const struct syntax *argument = node->parts[1]; argument; argument = argument->next) {
        bool named = argument->kind == SYNTAX_NAMED;
        json_t **group = named ? &call.named : &call.placed;
        if (!*group)
            *group = value_hold(rendering, named ? json_object() : json_array());
        if (named)
            value_put(rendering, *group, argument->name, evaluate(run, scope, argument->parts[0]));
        else
            value_append(rendering, *group, evaluate(run, scope, argument));
    }
    rendering->line = node->line;
    if (node->kind != SYNTAX_CALL)
        return builtin_call(node->kind, &call);
    scope = scope_of(scope, node->name);
    for (const struct syntax *macro = run->jinja->macros;
         scope && macro && value_spend(rendering, 1, 0); macro = macro->parts[2])
        if (macro->parts[3]->constant == json_object_get(scope->variables, node->name))
            return call_macro(run, macro, scope, &call);
    return builtin_call(node->kind, &call);
}

static json_t *evaluate_container(struct run *run, const struct scope *scope,
                                  const struct syntax *node)
{
    struct rendering *rendering = run->rendering;
    bool is_list = node->kind == SYNTAX_LIST;
    json_t *container = value_hold(rendering, is_list ? json_array() : json_object());
    for (const struct syntax *item = node->parts[0]; item; item = item->next) {
        json_t *value = evaluate(run, scope, item);
        if (is_list) {
            value_append(rendering, container, value);
            continue;
        }
        item = item->next;
        value_put(rendering, container, value_as_key(rendering, value), evaluate(run, scope, item));
    }
    value_weight(rendering, container);
    return container;
}

static json_t *evaluate_operator(struct run *run, const struct scope *scope,
                                 const struct syntax *node)
{
    json_t *left = evaluate(run, scope, node->parts[0]);
    bool is_or = strcmp(node->name, "or") == 0;
    if (!node->parts[1])
        return json_boolean(!value_is_true(left));
    if (is_or || strcmp(node->name, "and") == 0)
        return value_is_true(left) == is_or ? left : evaluate(run, scope, node->parts[1]);
    return value_operate(run->rendering, node->name, left, evaluate(run, scope, node->parts[1]));
}

static bool is_namespace(struct rendering *rendering, const json_t *value)
{
    size_t at = json_array_size(rendering->namespaces);
    while (at > 0 && json_array_get(rendering->namespaces, at - 1) != value &&
           value_spend(rendering, 1, 0))
        at--;
    return at > 0;
}

/* In Jinja d.items is the method, and so is d['items'] if there is no such key. True stands for it.
 */
static bool gives_method(struct rendering *rendering, json_t *object, json_t *key, bool dotted)
{
    const char *name = json_string_value(key);
    return name && json_is_object(object) && builtin_is_method(name) &&
           (dotted || !json_object_get(object, name)) && !is_namespace(rendering, object);
}

static json_t *evaluate_item(struct run *run, const struct scope *scope, const struct syntax *node)
{
    json_t *container = evaluate(run, scope, node->parts[0]), *keys[3];
    for (int i = 0; i < 3; i++)
        keys[i] = evaluate(run, scope, node->parts[i + 1]);
    if (json_is_string(keys[0]) && node->parts[0]->kind == SYNTAX_VARIABLE &&
        strcmp(node->parts[0]->name, "loop") == 0 &&
        string_starts_with(json_string_value(keys[0]), "depth"))
        return value_lack(run->rendering, "loop.depth");
    if (gives_method(run->rendering, container, keys[0], *node->name))
        return json_true();
    return node->kind == SYNTAX_ITEM ? value_item(run->rendering, container, keys[0])
                                     : value_slice(run->rendering, container, keys);
}

static json_t *capture(struct run *run, const struct scope *outer, const struct syntax *body)
{
    struct builder *output = run->output;
    int64_t start = output->length;
    struct mark mark = mark_of(run->rendering);
    execute(run, &(struct scope){value_hold(run->rendering, json_object()), outer}, body);
    release_to(run->rendering, mark);
    json_t *text = value_string(run->rendering, output->text + start, output->length - start);
    output->length = start;
    return text;
}

static json_t *evaluate_node(struct run *run, const struct scope *scope, const struct syntax *node)
{
    switch (node->kind) {
    case SYNTAX_CONSTANT:
        return node->constant;
    case SYNTAX_VARIABLE:
        return look_up(run, scope, node->name);
    case SYNTAX_LIST:
    case SYNTAX_DICT:
        return evaluate_container(run, scope, node);
    case SYNTAX_ITEM:
    case SYNTAX_SLICE:
        return evaluate_item(run, scope, node);
    case SYNTAX_OPERATOR:
        return evaluate_operator(run, scope, node);
    case SYNTAX_CHOICE:
        return evaluate(run, scope,
                        node->parts[value_is_true(evaluate(run, scope, node->parts[0])) ? 1 : 2]);
    case SYNTAX_CAPTURE:
        return capture(run, scope, node->parts[0]);
    default:
        return evaluate_call(run, scope, node);
    }
}

/* An absent node is undefined. */
static json_t *evaluate(struct run *run, const struct scope *scope, const struct syntax *node)
{
    if (!node)
        return run->rendering->undefined;
    run->rendering->line = node->line;
    json_t *value = descend(run) ? evaluate_node(run, scope, node) : run->rendering->undefined;
    run->depth--;
    return value;
}

/* ---- Statements ---- */

static void print(struct run *run, json_t *value)
{
    struct span_of_text text = value_text(run->rendering, value);
    if (run->output->length + text.length > JINJA_LONGEST_OUTPUT)
        value_fail(run->rendering, "it writes over 2 MiB");
    if (value_spend(run->rendering, text.length / 64, 0))
        builder_append(run->output, text.text, text.length);
    value_check(run->rendering, run->output->failed);
}

static void assign(struct run *run, const struct scope *scope, const struct syntax *targets,
                   json_t *value)
{
    bool unpack = targets->next != NULL;
    size_t count = 0;
    for (; targets; targets = targets->next) {
        json_t *item = unpack ? json_array_get(value, count++) : value;
        if (item)
            value_put(run->rendering, scope->variables, targets->name, item);
    }
    if (unpack && count != json_array_size(value))
        value_fail(run->rendering, "%zu names are given another number of values", count);
}

/* It stores a copy, so that no value comes to hold itself. */
static void assign_member(struct run *run, json_t *space, const char *name, json_t *value)
{
    struct rendering *rendering = run->rendering;
    if (!is_namespace(rendering, space))
        value_fail(rendering, "only a namespace's members can be set");
    json_t *old = json_object_get(space, name);
    int64_t weight = value_weight(rendering, value);
    rendering->lasting_bytes += weight - (old ? value_weight(rendering, old) : 0);
    if (!value_spend(rendering, weight / 64, 0))
        return;
    bool nested = json_is_array(value) || json_is_object(value);
    value_put(rendering, space, name,
              nested ? value_hold(rendering, json_deep_copy(value)) : value);
}

/* Gives the bytes that stay in use until the scope ends. */
static int64_t execute_set(struct run *run, const struct scope *scope, const struct syntax *node)
{
    struct rendering *rendering = run->rendering;
    int64_t before = rendering->bytes;
    json_t *value = evaluate(run, scope, node->parts[1]);
    if (*node->name) {
        assign_member(run, evaluate(run, scope, node->parts[0]), node->name, value);
        return 0;
    }
    assign(run, scope, node->parts[0], value);
    return json_is_string(value) ? (int64_t)json_string_length(value) : rendering->bytes - before;
}

static json_t *loop_items(struct run *run, const struct scope *outer, const struct syntax *node)
{
    struct rendering *rendering = run->rendering;
    json_t *items = value_items(rendering, evaluate(run, outer, node->parts[1]));
    if (!node->parts[2])
        return items;
    json_t *chosen = value_hold(rendering, json_array());
    for (size_t i = 0; i < json_array_size(items) && rendering->status == QUENCH_OK; i++) {
        struct mark mark = mark_of(rendering);
        struct scope scope = {value_hold(rendering, json_object()), outer};
        assign(run, &scope, node->parts[0], json_array_get(items, i));
        bool wanted = value_is_true(evaluate(run, &scope, node->parts[2]));
        release_to(rendering, mark);
        if (wanted)
            value_append(rendering, chosen, json_array_get(items, i));
    }
    return chosen;
}

static json_t *loop_facts(struct rendering *rendering, json_t *items, json_int_t i)
{
    json_int_t count = (json_int_t)json_array_size(items);
    value_spend(rendering, 16, 0);
    return value_hold(rendering,
                      json_pack("{sI sI sI sI sI sb sb sO* sO*}", "index", i + 1, "index0", i,
                                "revindex", count - i, "revindex0", count - i - 1, "length", count,
                                "first", i == 0, "last", i + 1 == count, "previtem",
                                i ? json_array_get(items, (size_t)i - 1) : NULL, "nextitem",
                                json_array_get(items, (size_t)i + 1)));
}

static enum flow execute_for(struct run *run, const struct scope *outer, const struct syntax *node)
{
    struct rendering *rendering = run->rendering;
    json_t *items = loop_items(run, outer, node);
    enum flow flow = FLOW_ON;
    for (size_t i = 0;
         i < json_array_size(items) && flow != FLOW_BREAK && rendering->status == QUENCH_OK; i++) {
        struct mark mark = mark_of(rendering);
        struct scope scope = {value_hold(rendering, json_object()), outer};
        value_put(rendering, scope.variables, "loop", loop_facts(rendering, items, (json_int_t)i));
        assign(run, &scope, node->parts[0], json_array_get(items, i));
        flow = execute(run, &scope, node->parts[3]);
        release_to(rendering, mark);
    }
    return json_array_size(items) ? FLOW_ON : execute(run, outer, node->parts[4]);
}

static enum flow execute_one(struct run *run, const struct scope *scope, const struct syntax *node)
{
    struct mark mark = mark_of(run->rendering);
    enum flow flow = node->kind == SYNTAX_BREAK      ? FLOW_BREAK
                     : node->kind == SYNTAX_CONTINUE ? FLOW_CONTINUE
                                                     : FLOW_ON;
    if (node->kind == SYNTAX_PRINT) {
        print(run, evaluate(run, scope, node->parts[0]));
    } else if (node->kind == SYNTAX_SET) {
        mark.bytes += execute_set(run, scope, node);
    } else if (node->kind == SYNTAX_MACRO) {
        value_put(run->rendering, scope->variables, node->name, node->parts[3]->constant);
    } else if (node->kind == SYNTAX_FOR) {
        flow = execute_for(run, scope, node);
    } else if (node->kind == SYNTAX_IF) {
        bool holds = value_is_true(evaluate(run, scope, node->parts[0]));
        release_to(run->rendering, mark);
        return execute(run, scope, node->parts[holds ? 1 : 2]);
    }
    release_to(run->rendering, mark);
    return flow;
}

static enum flow execute(struct run *run, const struct scope *scope, const struct syntax *node)
{
    enum flow flow = FLOW_ON;
    for (descend(run); node && flow == FLOW_ON && value_spend(run->rendering, 1, 0);
         node = node->next)
        flow = execute_one(run, scope, node);
    run->depth--;
    return flow;
}

enum quench_status jinja_render(const struct jinja *jinja, json_t *variables,
                                struct builder *output, enum jinja_fault *fault,
                                struct quench_error *error)
{
    struct rendering rendering = {json_string(""), json_array(), json_array(), json_array(),
                                  .error = error};
    struct scope given = {variables, NULL}, top = {json_object(), &given};
    output->length = 0;
    builder_append(output, "", 0);
    value_check(&rendering, !rendering.undefined || !rendering.held || !rendering.namespaces ||
                                !rendering.markup || !top.variables || output->failed);
    if (rendering.status == QUENCH_OK)
        execute(&(struct run){&rendering, jinja, output, 0}, &top, jinja->body);
    json_decref(top.variables);
    json_decref(rendering.held);
    json_decref(rendering.namespaces);
    json_decref(rendering.markup);
    json_decref(rendering.undefined);
    *fault = rendering.fault;
    return rendering.status;
}
