/* --profile: the time of each operation on each device. */
#ifndef QUENCH_SRC_PROFILE_REPORT_H
#define QUENCH_SRC_PROFILE_REPORT_H

#include "src/command.h"

/* Starts timing, if the call asks for it. */
enum quench_status profile_start(struct call *call);
/* These do nothing otherwise. */
enum quench_status profile_print(struct call *call);
void profile_add(const struct call *call, json_t **object);

typedef enum quench_status json_writer(struct call *call, const void *context, FILE *stream);
/* Prints what `write` gives: an object, or an array of them. Each gains the profile, if there is
 * one. */
enum quench_status profile_report_json(struct call *call, json_writer *write, const void *context);

#endif
