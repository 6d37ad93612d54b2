/* A repository's README.md: the hub's front matter, and a part between two marks that is quench's.
 */
#ifndef QUENCH_PUBLISH_PAGE_H
#define QUENCH_PUBLISH_PAGE_H

#include <jansson.h>

#include "engine/base/string.h"
#include "engine/store/region.h"

#define PAGE_BEGIN "<!-- quench card: begin. It rewrites this part, and keeps the rest. -->"
#define PAGE_END "<!-- quench card: end -->"

/* One run on the page. Paths start at the repository. */
struct page_entry {
    const struct quench_run_detail *detail;
    struct quench_recipe *recipe;
    const char *path;   /* to load: "." or a first part; NULL if it lies elsewhere */
    const char *mmproj; /* or NULL */
    const char *serve;  /* the command, or NULL */
    int part_count;
};

struct page {
    const struct quench_comparison *comparison; /* the smallest run first */
    const struct page_entry *entries;           /* in that order */
    const char *title, *base_model;             /* the latter may be NULL */
    bool has_plot;
};

/* From PAGE_BEGIN to PAGE_END. */
void page_write(const struct page *page, struct builder *text);

/*
 * Writes the front matter of `old`, which may be NULL, with the members of `given` in place of its
 * own and those of `defaults` that it lacks. Returns the rest of `old`.
 */
const char *front_matter_write(struct builder *text, const char *old, json_t *given,
                               json_t *defaults);

#endif
