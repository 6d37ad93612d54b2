/*
 * The three texts that an output carries about itself. In a folder each is a file. In a GGUF file
 * each is a key of fixed size, which is blank until the weights are written.
 */
#ifndef QUENCH_AUDIT_OUTPUT_DOCS_H
#define QUENCH_AUDIT_OUTPUT_DOCS_H

#include "engine/formats/gguf/gguf.h"

/* All that the docs are made from, besides the modules' results. */
struct doc_inputs {
    const struct qconfig *qconfig;
    const struct quench_recipe *recipe;
    const struct quench_plan_summary *summary;
};

/* One paper, open. Close its file whatever the outcome. */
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
/* A whole paper. A NULL text stands for a lack of memory. */
enum quench_status doc_save(const char *output, enum doc_kind kind, const char *text,
                            struct quench_error *error);
/* Whether the output's own recipe says that an adapter was merged. */
bool doc_names_adapter(const char *output);

#endif
