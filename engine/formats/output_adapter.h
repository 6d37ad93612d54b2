/* The PEFT adapter that goes with an output, laid out before any work as the output is. */
#ifndef QUENCH_FORMATS_OUTPUT_ADAPTER_H
#define QUENCH_FORMATS_OUTPUT_ADAPTER_H

#include "engine/formats/container.h"

/* Inside an output that is a folder; after a dot, it extends the name of one that is a file. */
#define OUTPUT_ADAPTER_FOLDER "adapter"

/* A module's f32 tensors, in the order that they lie in the file. */
enum output_adapter_part {
    OUTPUT_ADAPTER_A,
    OUTPUT_ADAPTER_B,
    OUTPUT_ADAPTER_MAGNITUDE,
    OUTPUT_ADAPTER_PARTS
};

/* {0} is none. */
struct output_adapter {
    struct file file;
    int64_t *starts; /* of each module's data, and then the end of the file */
};

/* Whether an adapter is asked for, and the module is a quantized Linear that PEFT can wrap. */
bool output_adapter_covers(const struct qconfig *qconfig, int module);
/* Of a covered module; 0 for a part that the adapter lacks. */
int64_t output_adapter_part_bytes(const struct qconfig *qconfig, int module,
                                  enum output_adapter_part part);
/* Adds the refusals and remarks that the adapter calls for. */
struct layout_totals output_adapter_measure(const struct qconfig *qconfig, struct notes *notes);

/* Writes the config and the header, and keeps any data. Close it whatever the outcome. */
enum quench_status output_adapter_open(struct output_adapter *adapter, const struct output *output,
                                       struct quench_error *error);
void output_adapter_close(struct output_adapter *adapter);
/* All of a module's data; empty if it has none. */
struct piece output_adapter_piece(const struct output_adapter *adapter, int module);

#endif
