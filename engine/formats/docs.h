/*
 * The three texts that an output carries about itself. In a folder each is a file. In a GGUF file
 * each is a key of fixed size, which is blank until the weights are written.
 */
#ifndef QUENCH_FORMATS_DOCS_H
#define QUENCH_FORMATS_DOCS_H

#include "engine/formats/gguf/gguf.h"

/* `quench card` may write this and a README.md beside them, which no manifest lists. */
#define PAGE_PLOT "kl-divergence.svg"

/* One doc, open. Close its file whatever the outcome. */
struct output_doc {
    struct file file;
    struct piece room; /* all of its file, unless it is embedded */
    bool embedded;
    int64_t length; /* written so far */
};

/* `output` is a folder or a GGUF file. */
enum quench_status doc_open(struct output_doc *doc, const char *output, enum doc_kind kind,
                            enum file_mode mode, struct quench_error *error);
enum quench_status doc_append(struct output_doc *doc, const char *text, int64_t length,
                              struct quench_error *error);
enum quench_status doc_finish(const struct output_doc *doc, struct quench_error *error);
/* A whole doc. A NULL text stands for a lack of memory. */
enum quench_status doc_save(const char *output, enum doc_kind kind, const char *text,
                            struct quench_error *error);
/* At most `limit` bytes of a doc that is open for reading, terminated. The caller frees. */
enum quench_status doc_read(struct output_doc *doc, int64_t limit, char **text,
                            struct quench_error *error);
/* Whether the output's own recipe says that an adapter was merged. */
bool doc_names_adapter(const char *output);
/* Of its key, if it is embedded, or else of its file. */
const char *doc_name(enum doc_kind kind, bool embedded);

/* `manifest` is where that doc lies in the part, and empty in all but the first. */
typedef enum quench_status part_visitor(void *context, int part, const char *path,
                                        struct piece manifest, struct quench_error *error);
/* Visits each part of an output that is not a folder. */
enum quench_status output_visit_parts(const char *output, part_visitor *visit, void *context,
                                      struct quench_error *error);

#endif
