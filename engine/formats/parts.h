/* The names of a split file's parts: model.gguf stands for model-00001-of-00003.gguf and so on. */
#ifndef QUENCH_FORMATS_PARTS_H
#define QUENCH_FORMATS_PARTS_H

#include <stdbool.h>

/* A file counts its parts in 16 bits. */
enum { MOST_PARTS = 65535 };

/* The caller frees each path, which is NULL when memory runs out. */

/* `part` counts from 0. A file of one part has the whole's name. */
char *parts_path(const char *whole, int part, int count);
/* The file beside it that holds its towers: mmproj-model.gguf. */
char *parts_mmproj_path(const char *whole);
/* Whether a GGUF tensor of that name belongs in that file. */
bool parts_is_mmproj_tensor(const char *name);
/* The name that a part stands under; any other path as it is. */
char *parts_whole_path(const char *path);
/* `path` if it exists; else the first of its parts that does; else `path`. */
char *parts_find_path(const char *path);

/* Whether there is a file at `whole`, or any part of one. */
bool parts_taken(const char *whole);

#endif
