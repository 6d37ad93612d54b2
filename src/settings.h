/* From options to what the engine takes. */
#ifndef QUENCH_SRC_SETTINGS_H
#define QUENCH_SRC_SETTINGS_H

#include "src/command.h"

/* Applies the recipe options to call->recipe; if there is none, to --recipe or the defaults. */
enum quench_status settings_recipe(struct call *call);
enum quench_status settings_resources(struct call *call, struct quench_resources *resources);

/* The recipe that --model_id implies, into call->recipe. */
enum quench_status aliases_recipe(struct call *call);
/* Applies those of ktransformers' options that are more than another name. */
enum quench_status aliases_apply(struct call *call);
/* After the options: sets or clears the server that they imply. */
enum quench_status aliases_imply_server(struct call *call);

#endif
