/* What `probe`, `fit` and `plan` share: finding or making the probe that serves a call's recipe. */
#ifndef QUENCH_SRC_SENSITIVITY_H
#define QUENCH_SRC_SENSITIVITY_H

#include "src/command.h"

/* Sets call->probe to the stored one, if it can be confirmed at once, or to NULL. */
enum quench_status sensitivity_recall(struct call *call);
/* The same, hashing or probing as needed. It may open call->model anew, with its weights. */
enum quench_status sensitivity_obtain(struct call *call, bool *probed);

#endif
