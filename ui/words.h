/* Numbers and states put into words, for the workbench and the commands alike. */
#ifndef QUENCH_UI_WORDS_H
#define QUENCH_UI_WORDS_H

#include <stdint.h>

struct words {
    char text[96];
};

struct words words_of(const char *format, ...) __attribute__((format(printf, 1, 2)));
struct words words_count(int64_t count);                   /* "1.25 M" */
struct words words_exact(int64_t count);                   /* "1,250,000" */
struct words words_plural(int64_t count, const char *one); /* "3 modules" */
struct words words_duration(double seconds);               /* "2m 05s" */
struct words words_figure(double value);                   /* three digits; "–" for NaN */
struct words words_size(double bytes);                     /* "1.50 GiB" */
struct words words_size_change(int64_t bytes);             /* "+1.50 GiB" */

struct quench_run;

/* "best Q4_K_M", without a method that has nothing to round. */
struct words words_recipe(const char *method, const char *scheme, const char *format);
/* It tells a pause from other interruptions. */
const char *words_run_status(const struct quench_run *run);
struct words words_escaped(const char *text); /* on one line, with \n and \t */

struct quench_evaluation;

/* The other's KL divergence: "12.0% worse" or "within noise"; "-" if they cannot be paired. */
struct words words_pairing(const struct quench_evaluation *first,
                           const struct quench_evaluation *other);

#endif
