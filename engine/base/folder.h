/* Files named relative to a folder. */
#ifndef QUENCH_BASE_FOLDER_H
#define QUENCH_BASE_FOLDER_H

#include "engine/base/json.h"

/* Whether a name from an index or a server is a plain relative path that stays in its folder. */
bool is_inner_path(const char *name);
/* A dangling link does not count. */
bool folder_has(const char *folder, const char *name);
enum quench_status folder_load_json(const char *folder, const char *name, json_t **object,
                                    struct quench_error *error);
enum quench_status make_parent_folders(const char *path, struct quench_error *error);
/* As file_save, making the folders on the way. */
enum quench_status save_in_folder(const char *folder, const char *name, const void *bytes,
                                  int64_t count, struct quench_error *error);

/* Any status but OK ends the visit and is returned. */
typedef enum quench_status name_visitor(void *context, const char *name,
                                        struct quench_error *error);
/* Visits the entries of the folder in byte order, or those of `inner` in it as "inner/name". */
enum quench_status folder_visit(const char *folder, const char *inner, name_visitor *visit,
                                void *context, struct quench_error *error);
/* Whether one of the globs, which spaces separate, matches in any letter case. */
bool name_matches(const char *name, const char *globs);

#endif
