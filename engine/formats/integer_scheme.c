#include "engine/formats/integer_scheme.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { SMALLEST_GROUP = 8, SMALLEST_USUAL_GROUP = 16, LARGEST_GROUP = 1 << 20 };

const char *const integer_usual_schemes[] = {"W2A16", "W3A16", "W4A16", "W8A16", NULL};

/* These two move *text past what they accept. */
static bool take_word(const char **text, const char *word)
{
    if (strncasecmp(*text, word, strlen(word)) != 0)
        return false;
    *text += strlen(word);
    return true;
}

static bool take_number(const char **text, int64_t *number)
{
    const char *start = *text;
    for (*number = 0; isdigit((unsigned char)**text) && *text - start < 9; ++*text)
        *number = *number * 10 + (**text - '0');
    return *text > start;
}

static bool take_suffix(const char **text, struct scheme *scheme)
{
    struct grid *grid = &scheme->grid;
    if (!take_word(text, "-") && !take_word(text, "_"))
        return false;
    if (take_word(text, "asym"))
        grid->symmetric = false;
    else if (take_word(text, "sym"))
        grid->symmetric = true;
    else if (take_word(text, "channel"))
        grid->group = 0;
    else if (scheme->inputs.kind != INPUTS_KEPT && take_word(text, "packed"))
        scheme->packed = true;
    else
        return take_word(text, "g") && take_number(text, &grid->group);
    return true;
}

bool integer_scheme_read(const struct quench_model *model, const char *text, struct scheme *scheme)
{
    *scheme = (struct scheme){.grid = {.kind = GRID_INTEGER,
                                       .group = GROUP_AUTOMATIC,
                                       .symmetric = true,
                                       .scale_type = model ? model->float_type : ELEMENT_BF16}};
    int64_t bits = 0;
    bool known = take_word(&text, "W") && take_number(&text, &bits);
    scheme->grid.bits = (int)bits;
    if (known && take_word(&text, "A8")) {
        scheme->inputs.kind = INPUTS_INT8;
        scheme->grid.group = bits == 8 ? 0 : GROUP_AUTOMATIC;
    } else {
        known = known && take_word(&text, "A16");
    }
    while (known && *text)
        known = take_suffix(&text, scheme);
    return known;
}

enum quench_status integer_parse_scheme(const struct quench_model *model, const char *text,
                                        struct scheme *scheme, struct quench_error *error)
{
    if (!integer_scheme_read(model, text, scheme) || scheme->inputs.kind != INPUTS_KEPT)
        return FAIL_INPUT(error,
                          "unknown scheme \"%s\": use W2A16, W3A16, W4A16 or W8A16, with -g<size> "
                          "or -channel and -asym if wanted, as in W4A16-g64-asym",
                          text);
    return integer_name_scheme(scheme, error);
}

static int input_bits(const struct scheme *scheme)
{
    return scheme->inputs.kind == INPUTS_KEPT ? 16 : 8;
}

enum quench_status integer_name_scheme(struct scheme *scheme, struct quench_error *error)
{
    const struct grid *grid = &scheme->grid;
    if ((grid->bits < 2 || grid->bits > 4) && grid->bits != 8)
        return FAIL_INPUT(error, "this format cannot store %d-bit weights: use 2, 3, 4 or 8 bits",
                          grid->bits);
    char grouping[24] = "";
    if (grid->group == 0)
        snprintf(grouping, sizeof grouping, "-channel");
    else if (grid->group >= SMALLEST_GROUP && grid->group <= LARGEST_GROUP)
        snprintf(grouping, sizeof grouping, "-g%" PRId64, grid->group);
    else if (grid->group != GROUP_AUTOMATIC)
        return FAIL_INPUT(error,
                          "a group size of %" PRId64 " is out of range: use %d to %d, or the "
                          "suffix -channel for one scale in each row",
                          grid->group, SMALLEST_GROUP, LARGEST_GROUP);
    /* Weight-only kernels multiply by a float scale; those for 8-bit inputs may assume its sign. */
    scheme->grid.signed_scales = grid->symmetric && scheme->inputs.kind == INPUTS_KEPT;
    memset(scheme->name, 0, sizeof scheme->name);
    snprintf(scheme->name, sizeof scheme->name, "W%dA%d%s%s%s", grid->bits, input_bits(scheme),
             grouping, grid->symmetric ? "" : "-asym", scheme->packed ? "-packed" : "");
    return QUENCH_OK;
}

enum quench_status integer_accepts(const struct quench_model *model, int module,
                                   const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    if (scheme->grid.group <= 0 || about->columns % scheme->grid.group == 0)
        return QUENCH_OK;
    char smaller[48] = "";
    for (int group = SMALLEST_GROUP; group <= 128; group *= 2)
        if (about->columns % group == 0)
            snprintf(smaller, sizeof smaller, "use groups of %d (W%dA%d-g%d), ", group,
                     scheme->grid.bits, input_bits(scheme), group);
    return FAIL_INPUT(
        error,
        "%s is %" PRId64 " wide, which a group size of %" PRId64
        " does not divide: %suse one scale in each row (W%dA%d-channel), or ignore it",
        about->name, about->columns, scheme->grid.group, smaller, scheme->grid.bits,
        input_bits(scheme));
}

enum quench_status integer_require_usual_group(const struct scheme *scheme, const char *format,
                                               int largest, struct quench_error *error)
{
    int64_t group = scheme->grid.group;
    if (group <= 0 || (group >= SMALLEST_USUAL_GROUP && group <= largest && !(group & (group - 1))))
        return QUENCH_OK;
    return FAIL_INPUT(error,
                      "loaders of the %s format do not take groups of %" PRId64
                      ": use a power of two from %d to %d, or the suffix -channel",
                      format, group, SMALLEST_USUAL_GROUP, largest);
}

enum quench_status integer_require_inner(const struct quench_module *module, const char *format,
                                         struct quench_error *error)
{
    if (module->role != QUENCH_ROLE_EMBEDDING && module->role != QUENCH_ROLE_HEAD)
        return QUENCH_OK;
    return FAIL_INPUT(error, "the %s format cannot quantize the embedding or the head: ignore %s",
                      format, module->name);
}

enum quench_status integer_require_one_group(const struct qconfig *qconfig, const char *format,
                                             struct quench_error *error)
{
    const struct scheme *schemes = qconfig->schemes;
    for (int i = 1; i < qconfig->scheme_count; i++)
        if (schemes[i].grid.group != schemes[0].grid.group)
            return FAIL_INPUT(
                error,
                "the %s format has one group size for the whole model, but the recipe has %s and "
                "%s: choose one, or use --format compressed-tensors",
                format, schemes[0].name, schemes[i].name);
    return QUENCH_OK;
}
