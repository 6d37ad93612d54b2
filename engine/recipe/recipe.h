/* A recipe in memory: option values as text, rules, and the comments that came with them. */
#ifndef QUENCH_RECIPE_RECIPE_H
#define QUENCH_RECIPE_RECIPE_H

#include "engine/base/error.h"

/* The keys of a recipe file: the options, then the two lists of rules. */
enum key {
    KEY_METHOD,
    KEY_FORMAT,
    KEY_SCHEME,
    KEY_BITS,
    KEY_GROUP_SIZE,
    KEY_ASYM,
    KEY_POSITIVE_SCALES,
    KEY_KV_CACHE,
    KEY_AXIS,
    KEY_QUANT_SCALE,
    KEY_QUANT_ZERO,
    KEY_DAMP,
    KEY_IMATRIX,
    KEY_CALIB,
    KEY_TEXT_COLUMN,
    KEY_CHAT_FORMAT,
    KEY_ENCODING,
    KEY_SAMPLES,
    KEY_SEQ_LEN,
    KEY_SEED,
    KEY_CONV_TEMPLATE,
    KEY_ADAPTER,
    KEY_EMIT_ADAPTER,
    KEY_DORA,
    KEY_ADD_FILE,
    KEY_SERVE,
    KEY_UNVERIFIED,
    KEY_TENSOR_PARALLEL,
    KEY_CONTEXT,
    KEY_CPU_MOE,
    KEY_PURE,
    KEY_ROTATE,
    KEY_TOKEN_EMBEDDING_TYPE,
    KEY_OUTPUT_TENSOR_TYPE,
    KEY_SPLIT_MAX_SIZE,
    OPTION_COUNT,
    KEY_IGNORE = OPTION_COUNT,
    KEY_RULES,
    KEY_COUNT
};

/* Either may be NULL. */
struct comments {
    char *above;  /* whole lines without their indentation, blank ones included */
    char *beside; /* from the "#" to the end of the line */
};

struct entry {
    char *value; /* NULL for the default, and for a list */
    int line;    /* in the file that was loaded, which orders the keys; 0 if it was not there */
    struct comments comments;
};

struct rule {
    char *pattern, *scheme;
    bool optional;
    struct comments comments;
};

struct quench_recipe {
    struct entry entries[KEY_COUNT];
    struct rule *rules; /* the ignores first */
    int rule_count, ignore_count;
    int64_t rule_capacity;
    struct rule *removed; /* those that had comments, in case their patterns come back */
    int64_t removed_count, removed_capacity;
    char *heading, *closing; /* comment lines before the first key and after the last */
};

/* Underscores may stand for hyphens. Looks among the first `count` keys. */
enum quench_status key_find(const char *name, int count, enum key *key, struct quench_error *error);
const char *key_name(enum key key);
/* Whether an option's value names a file or a folder. */
bool key_is_path(enum key key);
/* Whether it may name several, one on each line: see engine/text/sources.h. */
bool key_takes_list(enum key key);
/* Makes paths absolute, and if the run is `calibrated` ties hub data sets to a commit. */
enum quench_status recipe_pin_paths(struct quench_recipe *recipe, bool calibrated,
                                    struct quench_error *error);

enum quench_status recipe_set(struct quench_recipe *recipe, enum key key, const char *value,
                              struct quench_error *error);
/* These give the value in force. */
const char *recipe_text(const struct quench_recipe *recipe, enum key key);
int64_t recipe_integer(const struct quench_recipe *recipe, enum key key);
bool recipe_switch(const struct quench_recipe *recipe, enum key key);

#define ALL_DEFAULTS "# Every option has its default.\n"

/* As quench_recipe_yaml, with the paths as they stand. */
char *recipe_write_yaml(const struct quench_recipe *recipe);
/* The same for other machines: no comments, keys in one order, and of each path its last name. */
char *recipe_portable_yaml(const struct quench_recipe *recipe);

/* Accepts YAML's usual spellings. */
enum quench_status switch_parse(const char *text, bool *on, struct quench_error *error);
/* Refuses text that no format takes as a scheme. Whether this recipe's does is found on resolving.
 */
enum quench_status scheme_check(const struct quench_recipe *recipe, const char *text,
                                struct quench_error *error);
bool scheme_is_drop(const char *text);

#endif
