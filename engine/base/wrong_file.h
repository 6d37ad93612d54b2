/* What people get by mistake in place of a model's file. */
#ifndef QUENCH_BASE_WRONG_FILE_H
#define QUENCH_BASE_WRONG_FILE_H

#include "engine/base/error.h"

enum { WRONG_FILE_BYTES = 24 };

/* For a file that is known to be wrong. `start` is its first WRONG_FILE_BYTES, terminated. */
enum quench_status wrong_file_refuse(const char *path, const char *start,
                                     struct quench_error *error);

#endif
