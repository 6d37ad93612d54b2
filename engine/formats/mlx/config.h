/*
 * The output's config.json: the decoder's part of the source's, with every key that mlx-lm reads
 * spelled out. Its defaults are not transformers', and most of its classes know only the old keys.
 */
#ifndef QUENCH_FORMATS_MLX_CONFIG_H
#define QUENCH_FORMATS_MLX_CONFIG_H

#include "engine/formats/scheme.h"
#include "engine/model/settings.h"

/* `source` is the source's config, as side_files_config leaves it. */
enum quench_status mlx_config_make(const struct qconfig *qconfig, json_t *source, json_t **config,
                                   struct quench_error *error);

/* Close them whatever the outcome. */
enum quench_status mlx_settings_open(const struct quench_model *model, struct settings *settings,
                                     struct quench_error *error);

/* One of the words of a family's `keys` or `only`. */
struct mlx_word {
    char key[48], value[48];
    char sign; /* '=' or ':' before the value; 0 if there is none */
};

/* Moves *words, which may be NULL, on. */
bool mlx_next_word(const char **words, struct mlx_word *word);

/* Whether the layer has attention, and no window. */
bool mlx_layer_is_full(const struct decoder *decoder, int layer);
/* Up to and including the first such layer; 0 if there is none. */
int mlx_layer_period(const struct decoder *decoder);
/* Before the first with experts. */
int mlx_dense_layers(const struct decoder *decoder);

#endif
