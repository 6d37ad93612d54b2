/* Carrying an evaluation out, and showing its figures. */
#ifndef QUENCH_SRC_EVAL_REPORT_H
#define QUENCH_SRC_EVAL_REPORT_H

#include "src/command.h"

void evaluation_print(const struct quench_evaluation *evaluation);
void evaluation_print_worst(const struct quench_evaluation *evaluation);
/* A table for one text, with a row for each output. */
enum quench_status evaluations_print(struct call *call, const struct quench_eval_request *request,
                                     const struct quench_evaluation *results);

/* The caller frees the results' items, whatever the outcome. */
enum quench_status eval_carry_out(struct call *call, const struct quench_eval_request *request,
                                  const struct quench_resources *resources,
                                  struct quench_evaluations *results);
enum quench_status eval_report(struct call *call, const struct quench_eval_request *request,
                               const struct quench_resources *resources);

#endif
