/* The PEFT adapter that goes with an output, laid out before any work as the output is. */
#ifndef QUENCH_FORMATS_OUTPUT_ADAPTER_H
#define QUENCH_FORMATS_OUTPUT_ADAPTER_H

#include "engine/formats/container.h"

/* Inside an output that is a folder; after a dot, it extends the name of one that is a file. */
#define EMITTED_FOLDER "adapter"

/* A module's f32 tensors, in the order that they lie in the file. */
enum emitted_part { EMITTED_A, EMITTED_B, EMITTED_MAGNITUDE, EMITTED_PARTS };

/* {0} is none. */
struct emitted {
    struct file file;
    int64_t *starts; /* of each module's data, and then the end of the file */
};

/* Whether an adapter is asked for, and the module is a quantized Linear that PEFT can wrap. */
bool emitted_covers(const struct blueprint *blueprint, int module);
/* Of a covered module; 0 for a part that the adapter lacks. */
int64_t emitted_part_bytes(const struct blueprint *blueprint, int module, enum emitted_part part);
/* Adds the refusals and remarks that the adapter calls for. */
struct layout_totals emitted_measure(const struct blueprint *blueprint, struct notes *notes);

/* Writes the config and the header, and keeps any data. Close it whatever the outcome. */
enum quench_status emitted_open(struct emitted *emitted, const struct output *output,
                                struct quench_error *error);
void emitted_close(struct emitted *emitted);
/* All of a module's data; empty if it has none. */
struct piece emitted_piece(const struct emitted *emitted, int module);

#endif
