/* The config_groups of any tool's compressed-tensors checkpoint. */
#ifndef QUENCH_FORMATS_COMPRESSED_TENSORS_CONFIG_GROUPS_H
#define QUENCH_FORMATS_COMPRESSED_TENSORS_CONFIG_GROUPS_H

#include "engine/formats/hf/unpacking.h"

struct config_group {
    int bits;
    bool floating, symmetric;
    int64_t group_size;                /* 0 unless columns are grouped */
    int64_t block_rows, block_columns; /* 0 unless blocks share scales */
    struct input_grid inputs;
    bool static_inputs;  /* each module has an input_scale, or an input_global_scale */
    bool strange_inputs; /* quench cannot round activations as the group does */
    const char *name;
    const json_t *targets;
};

struct config_groups {
    int count;
    struct config_group list[];
};

/* Sets the folder's details to a struct config_groups. */
enum quench_status config_groups_read(struct packed_folder *folder, struct quench_error *error);

/* Whether the two would read a module's tensors and round its inputs alike. */
bool config_groups_agree(const struct config_group *a, const struct config_group *b);

/* How a group's targets match a module. The later, the stronger. */
enum claim { CLAIM_NONE, CLAIM_CLASS, CLAIM_PATTERN, CLAIM_NAME };

enum quench_status config_group_claim(const struct config_group *group, const char *name,
                                      enum claim *claim, struct quench_error *error);

#endif
