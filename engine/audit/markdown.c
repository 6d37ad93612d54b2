#include "engine/audit/markdown.h"

#include <ctype.h>
#include <string.h>

void markdown_quote_up_to(struct builder *text, const char *foreign, int longest)
{
    struct quench_printable_text safe = quench_printable(foreign);
    const unsigned char *bytes = (const unsigned char *)safe.text;
    int i = 0;
    for (; bytes[i] && (i < longest || (bytes[i] & 0xc0) == 0x80); i++) {
        bool inside_word =
            bytes[i] == '_' && i > 0 && isalnum(bytes[i - 1]) && isalnum(bytes[i + 1]);
        if (strchr("\\`*_[]<>|&!~#$:@", bytes[i]) && !inside_word)
            builder_append(text, "\\", 1);
        builder_append(text, bytes + i, 1);
    }
    builder_format(text, "%s", bytes[i] ? "..." : "");
}

void markdown_quote(struct builder *text, const char *foreign)
{
    markdown_quote_up_to(text, foreign, LONGEST_QUOTE);
}

void markdown_link(struct builder *text, const char *label, const char *path)
{
    builder_format(text, "[");
    markdown_quote(text, label);
    builder_format(text, "](./");
    for (const unsigned char *at = (const unsigned char *)path; *at; at++)
        builder_format(text, (*at < 0x80 && isalnum(*at)) || strchr("-._/", *at) ? "%c" : "%%%02X",
                       *at);
    builder_format(text, ")");
}

void markdown_code(struct builder *text, const char *lines)
{
    for (size_t length; *lines; lines += length + (lines[length] != '\0')) {
        length = strcspn(lines, "\r\n");
        builder_format(text, "    %.*s\n", (int)length, lines);
    }
}
