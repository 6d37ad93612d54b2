/* A model's tokenizer as GGUF keys. */
#ifndef QUENCH_FORMATS_GGUF_TOKENS_H
#define QUENCH_FORMATS_GGUF_TOKENS_H

#include "engine/formats/gguf/writer.h"
#include "engine/model/model.h"

enum token_type {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE,
};

/* Opens the tokenizer, and fails if llama.cpp would not do as it does. */
enum quench_status gguf_put_tokenizer(struct gguf_writer *writer, const struct quench_model *model);
/* The most RAM that this takes. All of it is freed again. */
int64_t gguf_tokenizer_bytes(const struct quench_model *model);

#endif
