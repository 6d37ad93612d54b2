/* A GGUF file cannot describe how text is split before BPE. It names one of llama.cpp's ways. */
#ifndef QUENCH_FORMATS_GGUF_SPLITTER_H
#define QUENCH_FORMATS_GGUF_SPLITTER_H

#include "engine/text/tokenizer.h"
#include "engine/text/tokenizer/draft.h"

/* SentencePiece's spelling of a space. */
#define SPACE_MARK "\u2581"

struct splitter {
    const char *name;  /* tokenizer.ggml.pre; NULL for SentencePiece */
    bool space_prefix; /* of SentencePiece */
};

/* Fails if llama.cpp has none that does as the tokenizer does. */
enum quench_status splitter_find(const struct tokenizer *tokenizer, const char *type,
                                 struct splitter *splitter, struct quench_error *error);
/*
 * Gives the draft the steps that llama.cpp has under that name. False if quench knows none.
 * *starts: whether llama.cpp then adds the start token, unless a key says otherwise.
 */
bool splitter_restore(const char *name, struct bpe_draft *draft, bool *starts);

#endif
