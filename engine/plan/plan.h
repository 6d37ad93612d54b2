/* Model, recipe and budget, made into all that a run will do and take. It reads only headers. */
#ifndef QUENCH_PLAN_PLAN_H
#define QUENCH_PLAN_PLAN_H

#include "engine/convert/conversion.h"
#include "engine/formats/hf/expert_size.h"
#include "engine/plan/resources.h"
#include "engine/recipe/resolve.h"

/* Modules in a rank's local output: one batch being written, and two just written. */
enum { LOCAL_OUTPUT_SLOTS = 3 * MOST_BATCHED };

struct quench_plan {
    const struct quench_model *model; /* with the recipe's adapter merged */
    struct quench_model *merged;      /* that model, if there is an adapter */
    struct quench_recipe *recipe;
    struct quench_resources resources;
    char *output; /* absolute; may be NULL */
    struct notes notes;

    struct resolution resolution;
    struct imatrix imatrix; /* open if the recipe names one that can be read */
    struct layout_totals totals;
    struct expert_sizes expert_sizes;
    struct conversion conversion; /* not yet begun */
    int64_t copied_bytes;         /* of the output, outside the quantized modules */

    struct allotment allotment;
    struct quench_token_count count; /* that plan_forecast was last given */
    struct memory_plan fit;
    bool cards_left_by_size;        /* as in struct choice */
    struct notes device_notes;      /* of the latest forecast; they follow the other notes */
    struct quench_error disk_fault; /* the last of the notes, while the disk is too small */
    struct quench_note disk_note;
    struct quench_memory *layers;
    struct quench_plan_summary summary;
};

/* These predict memory, disk and time again, for what is known of the samples. */
void plan_forecast(struct quench_plan *plan, struct quench_token_count count);
void plan_forecast_for(struct quench_plan *plan, const struct samples *samples);
/* Counts the tokens, if they are not known and the most that there may be are too many. */
void plan_count_if_tight(struct quench_plan *plan);
/* The least free memory with which a card could take a share of the work. */
int64_t plan_least_vram(const struct quench_plan *plan);
/* Predicted for the copying that follows the conversion. */
double plan_copying_seconds(const struct quench_plan *plan);
/* QUENCH_NO_FIT if the disks lack space, given that `written` bytes of the output are there. */
enum quench_status plan_check_disk(const struct quench_plan *plan, int64_t written,
                                   struct quench_error *error);

/* Whether the scheme, which may be NULL, would hold the module's codes, and so add no error. */
bool plan_keeps_codes(const struct quench_plan *plan, int module, const struct scheme *scheme);

#endif
