/* The end of a ladder, and model cards. */
#ifndef QUENCH_SRC_PUBLISHING_H
#define QUENCH_SRC_PUBLISHING_H

#include "src/json.h"

#define CARD_OPTIONS                                                                               \
    {"base-model", "ID", "the original's hub id, for the card (default: the source's)", NULL},     \
    {                                                                                              \
        "license", "ID", "its licence, such as apache-2.0 (default: as the source's card says)",   \
            NULL                                                                                   \
    }

/* Gives where the card is and how to upload it as *report, and but for --json prints that. */
enum quench_status publish_card(struct call *call, const struct quench_model_card_request *request,
                                json_t **report);
/* Evaluates the finished rungs and writes their card. */
enum quench_status publish_ladder(struct call *call, const struct quench_ladder *ladder,
                                  json_t **report);

#endif
