/* What comes before a card is opened: telling what it is, and getting its context. */
#ifndef QUENCH_KERNELS_CUDA_FINDING_H
#define QUENCH_KERNELS_CUDA_FINDING_H

#include "kernels/cuda/card.h"

/* Names a file that nvcc made of kernels.cu, to be loaded in place of the build's own. */
#define KERNELS_VARIABLE "QUENCH_CUDA_KERNELS"

/* Names the card, and fails it if it is too old. Its free memory is not yet known. */
void card_identify(struct card *card, struct card_description *description);
void card_take_context(struct card *card);
void card_drop_context(struct card *card);

#endif
