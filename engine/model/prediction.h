/*
 * Prediction (MTP) layers. Each has the decoder's attention and MLP, and a few weights more.
 * They follow the decoder's layers, under the same prefix or, as Qwen's and Nemotron's, under
 * "mtp.".
 */
#ifndef QUENCH_MODEL_PREDICTION_H
#define QUENCH_MODEL_PREDICTION_H

#include "engine/model/model.h"

#define PREDICTION_ROOT "mtp."
#define PREDICTION_KEYS "num_nextn_predict_layers mtp_num_hidden_layers"

enum { PREDICTION_MOST_WEIGHTS = 9 };

/* Nemotron stores each as two numbered layers: its attention, and then its MLP. */
bool prediction_is_paired(const struct family *family);
/* Whether their names start with PREDICTION_ROOT. */
bool prediction_has_root(const struct family *family);
/* The layer's number in that weight's name. `index` counts prediction layers from 0. */
int prediction_number(const struct decoder *decoder, const struct weight *weight, int index);
/* Those further weights, and their number. The last two, an embedding and a head, are optional. */
int prediction_weights(const struct decoder *decoder,
                       struct weight weights[PREDICTION_MOST_WEIGHTS]);
/* The sublayer that its attention (0) or its MLP (1) is built like. */
const struct sublayer *prediction_sublayer(const struct decoder *decoder, int index);
/* Whether it has that weight of those sublayers. It lacks mHC's. */
bool prediction_has(const struct weight *weight);
/*
 * The module or tensor that `layer` stores under the weight's name although the decoder does not
 * read it, or NONE. Of routed experts it is the first's.
 */
int prediction_find(const struct quench_model *model, const struct weight *weight, int layer);
/* How many prediction layers the checkpoint holds whole. */
int prediction_count(const struct quench_model *model);

#endif
