/* Files that get mistaken for text: archives, documents, and what a failed download leaves. */
#ifndef QUENCH_TEXT_INPUT_SIGNATURES_H
#define QUENCH_TEXT_INPUT_SIGNATURES_H

#include <stdint.h>

/* What the file that starts so is, and the way out; NULL if it may be text. */
const char *signature_of(const char *start, int64_t count);

#endif
