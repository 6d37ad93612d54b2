#include "engine/audit/listing.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/file.h"
#include "engine/base/string.h"
#include "engine/formats/parts.h"
#include "engine/model/shards.h"

/* No output is this deep, and it ends any loop of links. */
enum { DEEPEST_FOLDER = 5 };

struct walk {
    const char *folder;
    int depth;
    name_visitor *visit;
    void *context;
};

static enum quench_status visit_entry(void *context, const char *name, struct quench_error *error)
{
    struct walk inner = *(const struct walk *)context;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", inner.folder, name);
    return inner.depth++ < DEEPEST_FOLDER && path_is_folder(path)
               ? folder_visit(inner.folder, name, visit_entry, &inner, error)
               : inner.visit(inner.context, name, error);
}

enum quench_status listing_visit_files(const char *folder, name_visitor *visit, void *context,
                                       struct quench_error *error)
{
    return folder_visit(folder, NULL, visit_entry, &(struct walk){folder, 0, visit, context},
                        error);
}

static enum quench_status visit_side_file(void *context, const char *name,
                                          struct quench_error *error)
{
    const struct walk *walk = context;
    return name_matches(name, ".* *.safetensors " SHARD_INDEX)
               ? QUENCH_OK
               : walk->visit(walk->context, name, error);
}

enum quench_status listing_visit_side_files(const char *folder, name_visitor *visit, void *context,
                                            struct quench_error *error)
{
    return folder_visit(folder, NULL, visit_side_file, &(struct walk){folder, 0, visit, context},
                        error);
}

char *listing_shared_mmproj(const char *whole)
{
    const char *name = path_name(whole), *dash = strrchr(name, '-');
    return dash ? string_format("%.*smmproj-%.*s.gguf", (int)(name - whole), whole,
                                (int)(dash - name), name)
                : parts_mmproj_path(whole);
}

char *listing_find_mmproj(const char *whole)
{
    char *own = parts_mmproj_path(whole), *shared = own ? listing_shared_mmproj(whole) : NULL;
    bool shares = !shared || (!path_exists(own) && path_exists(shared));
    free(shares ? own : shared);
    return shares ? shared : own;
}
