/* The way back from a set of modules to patterns: few, and such as a person would write. */
#ifndef QUENCH_UI_NAMING_H
#define QUENCH_UI_NAMING_H

#include "engine/quench.h"
#include "ui/support.h"

struct naming;

/* Takes over the array, but not the names, which must outlive the result. */
struct naming *naming_new(const char **names, int count);
void naming_free(struct naming *naming);

/* Patterns that together match every name that is QUENCH_MEMBER_IN, and none that is
 * QUENCH_MEMBER_OUT. */
struct text_list naming_patterns(const struct naming *naming, const uint8_t *memberships);

#endif
