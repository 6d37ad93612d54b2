/* DeepSeek V4.1's n-gram hash takes tokens that differ only in case, accents or spaces as one. */
#ifndef QUENCH_TEXT_MERGED_IDS_H
#define QUENCH_TEXT_MERGED_IDS_H

#include "engine/model/model.h"

/* Fills in the decoder's merged_ids from the tokenizer, if the model has weights that need them. */
enum quench_status merged_ids_load(struct quench_model *model, struct quench_error *error);

#endif
