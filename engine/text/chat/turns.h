/* A row's columns as one list of turns, each still in the layout that it came in. */
#ifndef QUENCH_TEXT_CHAT_TURNS_H
#define QUENCH_TEXT_CHAT_TURNS_H

#include "engine/text/chat/cells.h"

/* The row's keys are those of columns_key. The caller releases the list. */
json_t *turns_from_row(struct cells *cells, json_t *row);

#endif
