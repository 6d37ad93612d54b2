/* Which files an output takes from its source. Outputs get uploaded, so this is an allow-list. */
#ifndef QUENCH_FORMATS_HF_SIDE_LIST_H
#define QUENCH_FORMATS_HF_SIDE_LIST_H

#include "engine/formats/scheme.h"

struct side_list {
    json_t *paths; /* a name in the output -> the path of its source */
    json_t *added; /* the names among them that the user added */
    int64_t bytes;
};

/* Free the list whatever the outcome. */
enum quench_status side_list_make(const struct qconfig *qconfig, struct side_list *list,
                                  struct quench_error *error);
void side_list_free(struct side_list *list);

/* Whether some format writes a file or folder of that name itself. */
bool side_name_is_reserved(const char *name);

#endif
