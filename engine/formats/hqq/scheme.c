#include "engine/formats/hqq/scheme.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/formats/hqq/container.h"
#include "engine/quant/byte_parameters.h"

enum { USUAL_GROUP = 64, GROUP_UNIT = 8, LARGEST_GROUP = 1 << 16, LARGEST_STRIDED_GROUP = 1024 };

const char *const hqq_usual_schemes[] = {"W1A16", "W2A16", "W3A16", "W4A16", "W8A16", NULL};

struct slab_matrix hqq_matrix(const struct quench_module *module, const struct scheme *scheme)
{
    int64_t size = grid_group_size(&scheme->grid, module->columns);
    return (struct slab_matrix){.groups = module->rows * module->columns / size,
                                .group_size = size,
                                .strided = scheme->strided,
                                .bits = scheme->grid.bits,
                                .scale_type = scheme->grid.scale_type,
                                .zero_type = scheme->grid.scale_type};
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return length == strlen(word) && strncasecmp(text, word, length) == 0;
}

static bool apply_suffix(const char *text, size_t length, struct scheme *scheme)
{
    char *end = NULL;
    if (is_word(text, length, "axis0") || is_word(text, length, "axis1"))
        scheme->strided = text[length - 1] == '0';
    else if (is_word(text, length, "qscale"))
        scheme->byte_scales = true;
    else if (is_word(text, length, "qzero"))
        scheme->byte_zeros = true;
    else if (is_word(text, length, "channel"))
        scheme->grid.group = 0;
    else if (tolower((unsigned char)text[0]) == 'g' && isdigit((unsigned char)text[1]))
        scheme->grid.group = strtoll(text + 1, &end, 10);
    else
        return is_word(text, length, "asym");
    return !end || end == text + length;
}

enum quench_status hqq_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error)
{
    size_t length = strcspn(text, "-_");
    bool known = tolower((unsigned char)text[0]) == 'w' && isdigit((unsigned char)text[1]) &&
                 is_word(text + 2, length - 2, "A16");
    enum element type = model ? model->float_type : ELEMENT_BF16;
    *scheme = (struct scheme){.grid = GRID_HQQ(known ? text[1] - '0' : 0, USUAL_GROUP, type)};
    for (const char *rest = text + length; known && *rest; rest += length) {
        length = strcspn(++rest, "-_");
        known = apply_suffix(rest, length, scheme);
    }
    if (known)
        return hqq_name_scheme(scheme, error);
    return FAIL_INPUT(error,
                      "unknown scheme \"%s\": use W1A16, W2A16, W3A16, W4A16 or W8A16, with "
                      "-g<size> or -channel, -axis0, -qscale and -qzero if wanted",
                      text);
}

enum quench_status hqq_name_scheme(struct scheme *scheme, struct quench_error *error)
{
    const struct grid *grid = &scheme->grid;
    if ((grid->bits < 1 || grid->bits > 4) && grid->bits != 8)
        return FAIL_INPUT(error, "hqq cannot pack %d-bit weights: use 1, 2, 3, 4 or 8 bits",
                          grid->bits);
    int largest = scheme->strided ? LARGEST_STRIDED_GROUP : LARGEST_GROUP;
    if (grid->group % GROUP_UNIT || grid->group > largest || (!grid->group && scheme->strided))
        return FAIL_INPUT(error,
                          "hqq takes no group size of %" PRId64 " on axis %d: use a multiple of %d "
                          "up to %d",
                          grid->group ? grid->group : -1, !scheme->strided, GROUP_UNIT, largest);
    char grouping[12] = "channel";
    if (grid->group)
        snprintf(grouping, sizeof grouping, "g%d", (int)grid->group);
    memset(scheme->name, 0, sizeof scheme->name);
    snprintf(scheme->name, sizeof scheme->name, "W%cA16-%s%s%s%s", '0' + grid->bits, grouping,
             scheme->strided ? "-axis0" : "", scheme->byte_scales ? "-qscale" : "",
             scheme->byte_zeros ? "-qzero" : "");
    return QUENCH_OK;
}

enum quench_status hqq_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    if (quench_role_is_table(about->role))
        return FAIL_INPUT(error, "%s is an embedding, and hqq has only linear layers: ignore it",
                          about->name);
    struct slab_matrix matrix = hqq_matrix(about, scheme);
    struct slabs slabs = slabs_of(&matrix);
    if (matrix.groups * matrix.group_size != about->rows * about->columns)
        return FAIL_INPUT(error,
                          "%s has %" PRId64 " x %" PRId64 " weights, which groups of %" PRId64
                          " do not divide: use a smaller group, or ignore it",
                          about->name, about->rows, about->columns, matrix.group_size);
    if (!slabs.whole)
        return FAIL_INPUT(error,
                          "%s has %" PRId64 " groups, and at %d bits hqq packs them %d at a time: "
                          "use a smaller group or --axis 0, or ignore it",
                          about->name, matrix.groups, matrix.bits, slabs.count);
    return QUENCH_OK;
}

void hqq_review(const struct qconfig *qconfig, struct notes *notes)
{
    int64_t saved = 0;
    bool asked = false;
    for (int i = 0; i < qconfig->model->info.module_count; i++) {
        const struct scheme *scheme = qconfig_scheme(qconfig, i);
        if (!scheme || !(scheme->byte_scales || scheme->byte_zeros))
            continue;
        int64_t groups = hqq_matrix(&qconfig->model->modules[i].about, scheme).groups;
        asked = true;
        saved += (scheme->byte_scales + scheme->byte_zeros) *
                 (groups * element_bytes(scheme->grid.scale_type) -
                  byte_parameters_size(&scheme->grid, groups));
    }
    if (!asked)
        return;
    struct layout_totals totals = hqq_container.measure(qconfig);
    int64_t packed = totals.tensor_bytes - saved;
    notes_add(notes, QUENCH_WARNING,
              "hqq cannot store 8-bit scales or zeros packed, so the output has their error but "
              "not their saving: packed, it would take %s (%" PRId64 " bytes, %.3f bits per "
              "weight) in place of %s",
              quench_format_size(packed).text, packed,
              8 * (double)packed / (double)totals.parameters,
              quench_format_size(totals.tensor_bytes).text);
}
