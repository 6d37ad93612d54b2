/* Edits a card's front matter line by line, so that what people wrote in it stays as it is. */
#include <stdlib.h>
#include <string.h>

#include "engine/audit/origin.h"
#include "engine/publish/page.h"

/* JSON is YAML too, and needs no thought about quoting. */
static void write_member(struct builder *text, const char *key, size_t length, const json_t *value)
{
    char *json = json_dumps(value, JSON_ENCODE_ANY);
    text->failed |= !json;
    builder_format(text, "%.*s: %s\n", (int)length, key, json ? json : "");
    free(json);
}

const char *front_matter_write(struct builder *text, const char *old, json_t *given,
                               json_t *defaults)
{
    const char *end = NULL, *start = old ? front_matter_find(old, &end) : NULL;
    bool replaced = false;
    text->failed |= json_object_update(defaults, given) != 0;
    builder_format(text, "---\n");
    for (const char *line = start; line && line < end; line = strchr(line, '\n') + 1) {
        if (!strchr(" \t\r\n-#", *line)) { /* else it goes on with the key before */
            size_t length = strcspn(line, " :\n");
            replaced = json_object_getn(given, line, length) != NULL;
            if (replaced)
                write_member(text, line, length, json_object_getn(given, line, length));
            json_object_deln(defaults, line, length);
        }
        if (!replaced)
            builder_append(text, line, strchr(line, '\n') + 1 - line);
    }
    const char *key;
    json_t *value;
    json_object_foreach(defaults, key, value)
    {
        write_member(text, key, strlen(key), value);
    }
    builder_format(text, "---");
    return start ? end + strcspn(end, "\n") : old;
}
