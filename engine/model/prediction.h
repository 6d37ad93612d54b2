/*
 * Prediction (MTP) layers. Each is built like the decoder's last layer, with a few weights more.
 * They follow the decoder's layers, under the same prefix or, as Qwen's, under "mtp.".
 */
#ifndef QUENCH_MODEL_PREDICTION_H
#define QUENCH_MODEL_PREDICTION_H

#include "engine/model/model.h"

#define PREDICTION_ROOT "mtp."
#define PREDICTION_KEYS "num_nextn_predict_layers mtp_num_hidden_layers"

/* The last two, an embedding and a head, are optional. */
enum { PREDICTION_WEIGHTS = 6, PREDICTION_NEEDED_WEIGHTS = 4 };

/* One of those further weights. */
struct weight prediction_weight(const struct decoder *decoder, int index);
/*
 * The module or tensor that `layer` stores under the weight's name although the decoder does not
 * read it, or NONE. Of routed experts it is the first's.
 */
int prediction_find(const struct quench_model *model, const struct weight *weight, int layer);
/* How many prediction layers the checkpoint holds whole. */
int prediction_count(const struct quench_model *model);

#endif
