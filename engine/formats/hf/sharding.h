/* An inventory placed in safetensors files: the layer that the Hugging Face containers share. */
#ifndef QUENCH_FORMATS_HF_SHARDING_H
#define QUENCH_FORMATS_HF_SHARDING_H

#include "engine/base/numbers.h"
#include "engine/formats/container.h"
#include "engine/formats/hf/copying.h"
#include "engine/formats/hf/inventory.h"
#include "engine/formats/plain.h"

/* Tensor data in a shard, unless one item alone is more. */
#define SHARD_BYTES (4 * GIB)

struct layout_totals sharding_measure(const struct qconfig *qconfig, module_packing *packing);
/* A packed module's pieces are its tensors, in the packing's order. A decoded one has one piece. */
enum quench_status sharding_lay_out(const struct qconfig *qconfig, module_packing *packing,
                                    int64_t shard_bytes, struct layout *layout,
                                    struct quench_error *error);

enum { ITEM_NAME_SIZE = 640 };

/* In place of an inventory: the items of a format that names and joins tensors in its own way. */
struct item_list {
    const char *format; /* as the files' metadata gives it */
    /* Start with *at 0. The item's name may be written to `name`. */
    bool (*next)(const struct qconfig *qconfig, int *at, char *name, struct inventory_item *item);
};

struct layout_totals sharding_measure_list(const struct qconfig *qconfig,
                                           const struct item_list *items);
void sharding_visit_list(const struct qconfig *qconfig, const struct item_list *items,
                         quench_tensor_visitor *visit, void *context);
/* It leaves the modules' placements to the caller. */
enum quench_status sharding_lay_out_list(const struct qconfig *qconfig,
                                         const struct item_list *items, struct layout *layout,
                                         struct quench_error *error);

void sharding_free_details(void *details);
/* Every header and, with several shards, the index. */
enum quench_status sharding_write_headers(const struct output *output, struct quench_error *error);

/* The quantization_config of an output whose leading_scheme is given. NULL without memory. */
typedef json_t *config_maker(const struct output *output, int leading);

/* Headers, side files and config.json; also the quantization_config alone, if it has a file name.
 */
enum quench_status sharding_write_frame(const struct output *output, config_maker *make_config,
                                        const char *file_name, struct quench_error *error);

/* Where a packed module's tensor is, by its place in the packing. Absent past the last. */
struct position sharding_piece(const struct output *output, int module, int piece);
/* Fails, naming the module, unless its scales are finite as `type`. */
enum quench_status sharding_check_scales(const struct output *output, int module,
                                         const struct quantized_rows *rows, enum element type,
                                         struct quench_error *error);

/* Defines the functions that SHARDED_MEMBERS puts into a struct container. */
#define DEFINE_SHARDED_LAYOUT(packing)                                                             \
    static int64_t module_bytes(const struct quench_model *model, int module,                      \
                                const struct scheme *scheme)                                       \
    {                                                                                              \
        return inventory_module_bytes(model, module, scheme, packing);                             \
    }                                                                                              \
    static struct layout_totals measure(const struct qconfig *qconfig)                             \
    {                                                                                              \
        return sharding_measure(qconfig, packing);                                                 \
    }                                                                                              \
    static void list_tensors(const struct qconfig *qconfig, quench_tensor_visitor *visit,          \
                             void *context)                                                        \
    {                                                                                              \
        inventory_list_tensors(qconfig, packing, visit, context);                                  \
    }                                                                                              \
    static enum quench_status lay_out(const struct qconfig *qconfig, struct layout *layout,        \
                                      struct quench_error *error)                                  \
    {                                                                                              \
        return sharding_lay_out(qconfig, packing, SHARD_BYTES, layout, error);                     \
    }
#define SHARDED_MEMBERS                                                                            \
    .module_bytes = module_bytes, .measure = measure, .lay_out = lay_out,                          \
    .free_details = sharding_free_details, .list_tensors = list_tensors,                           \
    .write_rest = copy_unquantized

/* Elements are 8, 4, 2 or 1 bytes. Shards hold the widest first, which aligns them all. */
enum { WIDTH_CLASSES = 4 };

/* A walk through the items of a layout. */
struct tour {
    struct inventory_item item;
    int shard;
    int64_t offsets[ITEM_MAX_TENSORS]; /* of the item's tensors, from the start of the file */

    const struct shards *shards;
    struct inventory inventory;
    int at; /* in an item_list, with its item's name */
    char name[ITEM_NAME_SIZE];
    int64_t filled[WIDTH_CLASSES]; /* bytes of this shard so far */
};

struct tour tour_start(const struct qconfig *qconfig, const struct layout *layout);
bool tour_next(struct tour *tour);

#endif
