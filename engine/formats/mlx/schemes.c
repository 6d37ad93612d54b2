#include "engine/formats/mlx/schemes.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "engine/formats/integer_scheme.h"
#include "engine/formats/mlx/families.h"

enum { SMALLEST_GROUP = 32 };

const char *const mlx_usual_schemes[] = {"W2A16", "W3A16", "MXFP4", "W4A16",
                                         "W5A16", "W6A16", "W8A16", NULL};

enum quench_status mlx_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error)
{
    if (strcasecmp(text, "MXFP4") == 0 || strcasecmp(text, "MXFP4A16") == 0)
        *scheme = (struct scheme){.grid = GRID_MXFP4};
    else if (!integer_scheme_read(model, text, scheme) || scheme->inputs.kind != INPUTS_KEPT)
        return FAIL_INPUT(error,
                          "unknown scheme \"%s\": MLX has W2A16 to W6A16 and W8A16, with -g32, "
                          "-g64 or -g128 if wanted, and MXFP4",
                          text);
    return mlx_name_scheme(scheme, error);
}

/* Every affine group has an offset, so "-sym" and "-asym" make no difference. */
enum quench_status mlx_name_scheme(struct scheme *scheme, struct quench_error *error)
{
    struct grid *grid = &scheme->grid;
    memset(scheme->name, 0, sizeof scheme->name);
    if (grid->kind == GRID_E2M1) {
        stpcpy(scheme->name, "MXFP4");
        if (grid->bits == 4 && grid->group == SMALLEST_GROUP && grid->symmetric)
            return QUENCH_OK;
        return FAIL_INPUT(error, "MXFP4 has 4 bits, groups of 32 and no offsets: leave out --bits, "
                                 "--group-size and --asym");
    }
    if (grid->bits < 2 || grid->bits == 7 || grid->bits > 8)
        return FAIL_INPUT(error, "MLX has no %d-bit weights: use 2, 3, 4, 5, 6 or 8 bits",
                          grid->bits);
    if (grid->group != GROUP_AUTOMATIC && grid->group != 32 && grid->group != 64 &&
        grid->group != 128)
        return FAIL_INPUT(error, "MLX has only groups of 32, 64 and 128: use one, as in W%dA16-g64",
                          grid->bits);
    *grid = (struct grid)GRID_MLX(grid->bits, grid->group, grid->scale_type);
    int length = snprintf(scheme->name, sizeof scheme->name, "W%dA16", grid->bits);
    if (grid->group != GROUP_AUTOMATIC)
        snprintf(scheme->name + length, sizeof scheme->name - (size_t)length, "-g%d",
                 (int)grid->group);
    return QUENCH_OK;
}

enum quench_status mlx_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error)
{
    const struct quench_module *about = &model->modules[module].about;
    if (about->extra)
        return FAIL_INPUT(error, "mlx-lm has no place for %s: remove its rule", about->name);
    if (about->tied && mlx_ties_head(model))
        return FAIL_INPUT(error, "%s is tied to the embedding: give that the scheme", about->name);
    if (about->role == QUENCH_ROLE_KV_B)
        return FAIL_INPUT(error,
                          "mlx-lm cuts %s in two as it loads, and would round it again: ignore it",
                          about->name);
    if (scheme->grid.group > 0 && about->columns % scheme->grid.group)
        return FAIL_INPUT(error, "%s is %" PRId64 " wide, which groups of %d do not divide: %s",
                          about->name, about->columns, (int)scheme->grid.group,
                          about->columns % SMALLEST_GROUP ? "ignore it"
                                                          : "use groups of 32, or ignore it");
    return QUENCH_OK;
}

/*
 * Gemma 4's table of per-layer inputs counts as sensitive, but can be half of the model. So do
 * MiniMax M3's q, k and v, only because vLLM joins them with its indexer.
 */
bool mlx_spares(const struct quench_model *model, int module)
{
    const struct module *own = &model->modules[module];
    bool qkv = own->about.role >= QUENCH_ROLE_Q && own->about.role <= QUENCH_ROLE_V;
    return own->about.role == QUENCH_ROLE_KV_B || own->about.columns % SMALLEST_GROUP ||
           (own->sensitive && !qkv && !quench_role_is_table(own->about.role));
}
