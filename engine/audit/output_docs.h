/*
 * The three texts that an output carries about itself. In a folder each is a file. In a GGUF file
 * each is a key of fixed size, which is blank until the weights are written.
 */
#ifndef QUENCH_AUDIT_OUTPUT_DOCS_H
#define QUENCH_AUDIT_OUTPUT_DOCS_H

#include "engine/formats/gguf/gguf.h"

/* All that the papers are made from, besides the modules' results. */
struct dossier {
    const struct blueprint *blueprint;
    const struct quench_recipe *recipe;
    const struct quench_plan_summary *summary;
};

/* One paper, open. Close its file whatever the outcome. */
struct paper {
    struct file file;
    struct piece room; /* all of its file, unless it is embedded */
    bool embedded;
    int64_t length; /* written so far */
};

/* `output` is a folder or a GGUF file. */
enum quench_status paper_open(struct paper *paper, const char *output, enum paper_kind kind,
                              enum file_mode mode, struct quench_error *error);
enum quench_status paper_append(struct paper *paper, const char *text, int64_t length,
                                struct quench_error *error);
enum quench_status paper_finish(const struct paper *paper, struct quench_error *error);
/* A whole paper. A NULL text stands for a lack of memory. */
enum quench_status paper_save(const char *output, enum paper_kind kind, const char *text,
                              struct quench_error *error);
/* Whether the output's own recipe says that an adapter was merged. */
bool paper_names_adapter(const char *output);

#endif
