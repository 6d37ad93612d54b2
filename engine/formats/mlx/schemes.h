/* MLX's affine schemes and MXFP4. These fill the like members of struct container. */
#ifndef QUENCH_FORMATS_MLX_SCHEMES_H
#define QUENCH_FORMATS_MLX_SCHEMES_H

#include "engine/formats/scheme.h"

extern const char *const mlx_usual_schemes[];

enum quench_status mlx_parse_scheme(const struct quench_model *model, const char *text,
                                    struct scheme *scheme, struct quench_error *error);
enum quench_status mlx_name_scheme(struct scheme *scheme, struct quench_error *error);
enum quench_status mlx_accepts(const struct quench_model *model, int module,
                               const struct scheme *scheme, struct quench_error *error);
bool mlx_spares(const struct quench_model *model, int module);

#endif
