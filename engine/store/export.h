/* The writers of a comparison. False means that memory ran out or the stream failed. */
#ifndef QUENCH_STORE_EXPORT_H
#define QUENCH_STORE_EXPORT_H

#include "engine/base/error.h"

bool export_json(const struct quench_comparison *comparison, FILE *stream);
bool export_svg(const struct quench_comparison *comparison, FILE *stream);

bool export_sizes_svg(const struct quench_comparison *comparison, FILE *stream);

/* Saves that last one, the plot of KL divergence against size. It replaces only an earlier plot. */
enum quench_status export_size_plot(const struct quench_comparison *comparison, const char *path,
                                    struct quench_error *error);

#endif
