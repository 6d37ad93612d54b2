/* Other people's text in Markdown, where it must open no markup, tag or table cell. */
#ifndef QUENCH_AUDIT_MARKDOWN_H
#define QUENCH_AUDIT_MARKDOWN_H

#include "engine/base/string.h"

enum { LONGEST_QUOTE = 120 }; /* bytes, before they are escaped */

void markdown_quote(struct builder *text, const char *foreign);
void markdown_quote_up_to(struct builder *text, const char *foreign, int longest);
/* `path` is relative. */
void markdown_link(struct builder *text, const char *label, const char *path);
/* Lines of an indented block, which no text can close. */
void markdown_code(struct builder *text, const char *lines);

#endif
