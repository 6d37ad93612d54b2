/* The names in a folder, in an order that is the same everywhere. */
#ifndef QUENCH_AUDIT_LISTING_H
#define QUENCH_AUDIT_LISTING_H

#include "engine/base/folder.h"

/* Every file, those in subfolders included. */
enum quench_status listing_visit_files(const char *folder, name_visitor *visit, void *context,
                                       struct quench_error *error);
/* What a model's folder holds at its top, but for hidden entries, its weights and their index. */
enum quench_status listing_visit_side_files(const char *folder, name_visitor *visit, void *context,
                                            struct quench_error *error);

/* The caller frees these two. A ladder's files share one: model-Q8_0.gguf has mmproj-model.gguf. */
char *listing_shared_mmproj(const char *whole);
/* The file's own, unless only the shared one exists. */
char *listing_find_mmproj(const char *whole);

#endif
