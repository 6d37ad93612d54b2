/* libyaml's complaints, with their line and what to do about them. */
#ifndef QUENCH_RECIPE_YAML_FAULT_H
#define QUENCH_RECIPE_YAML_FAULT_H

#include <yaml.h>

#include "engine/base/error.h"

#define QUOTING_ADVICE "put patterns in single quotes, as in '*.q_proj' or 're:.*\\.mlp'"

/* For a parser that has failed. *line counts from 1, and stays if libyaml knows of none. */
enum quench_status yaml_fault_explain(const yaml_parser_t *parser, int *line,
                                      struct quench_error *error);

#endif
