/* The tokenizer as MLC takes it: from tokenizer.json alone. `tokenizer` may be NULL. */
#ifndef QUENCH_FORMATS_MLC_TOKENS_H
#define QUENCH_FORMATS_MLC_TOKENS_H

#include "engine/formats/container.h"
#include "engine/text/tokenizer.h"

/* The chat config's tokenizer_info. NULL when memory runs out. */
json_t *mlc_tokenizer_info(const struct tokenizer *tokenizer);
/* Gives the output a tokenizer.json, if the model has none, and the tokens that other files add. */
enum quench_status mlc_tokenizer_amend(const struct output *output,
                                       const struct tokenizer *tokenizer,
                                       struct quench_error *error);

#endif
