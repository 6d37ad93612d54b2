/* Gathers tensors, from headers or from a config, into a checkpoint's sorted table. */
#ifndef QUENCH_MODEL_TENSOR_LIST_H
#define QUENCH_MODEL_TENSOR_LIST_H

#include "engine/base/string.h"
#include "engine/model/safetensors.h"

enum { MOST_TENSORS = 1 << 21 };

/* Start from {0}. A failed addition is remembered, and reported by tensor_list_finish. */
struct tensor_list {
    struct tensor *tensors;
    int64_t count, capacity;
    struct builder names;
    bool failed;
};

/* Works out `bytes` from the type and shape. False if that would pass 256 TiB. */
bool tensor_measure(struct tensor *tensor);

/* Copies the name. */
void tensor_list_add(struct tensor_list *list, const struct tensor *tensor);
/* Moves the tensors into `checkpoint`. Call tensor_list_free whatever the outcome. */
enum quench_status tensor_list_finish(struct tensor_list *list, struct checkpoint *checkpoint,
                                      struct quench_error *error);
void tensor_list_free(struct tensor_list *list);

enum quench_status checkpoint_rename(struct checkpoint *checkpoint, int tensor, const char *name,
                                     struct quench_error *error);
/* Takes out of the names what torch.compile, DDP, FSDP, PEFT and other wrappers put in. */
enum quench_status checkpoint_unwrap(struct checkpoint *checkpoint, struct quench_error *error);

#endif
