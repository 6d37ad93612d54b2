/* Chat formats as MLC's runtime takes them: roles and separators, with no Jinja. */
#ifndef QUENCH_FORMATS_MLC_CONVERSATION_H
#define QUENCH_FORMATS_MLC_CONVERSATION_H

#include "engine/formats/mlc/parameters.h"
#include "engine/formats/mlc/template.h"
#include "engine/text/tokenizer.h"

/*
 * The conv_template of that name. With NULL it is the one that the tokenizer and the family
 * suggest, unless the model's own template writes turns otherwise: then one is made from that.
 * `start` is the start token's id and `ends` an array of end tokens. NULL when memory runs out.
 */
json_t *mlc_conversation(const char *name, const struct mlc_family *family,
                         const struct tokenizer *tokenizer, const struct template_parts *own,
                         json_t *start, const json_t *ends);

#endif
