/*
 * A Hugging Face folder whose matrices are quantized, seen as one of floats. Each quant_method has
 * a `struct unpacking`, which tells a matrix by its tensors' names, types and shapes.
 */
#ifndef QUENCH_FORMATS_HF_UNPACKING_H
#define QUENCH_FORMATS_HF_UNPACKING_H

#include "engine/base/json.h"
#include "engine/formats/hf/inventory.h"
#include "engine/formats/plain.h"

enum { MOST_SOURCE_SCHEMES = 64, TENSOR_NAME_ROOM = LONGEST_TENSOR_NAME + 32 };

/* A quantized matrix [rows, columns], or a stack of them. */
struct packed_tensor {
    int tensors[MODULE_MAX_PIECES]; /* of the stored ones, or NONE; the codes come first */
    int slabs;                      /* 0 unless it is a stack */
    bool transposed;                /* as floats it is [slabs, columns, rows] */
    int variant;                    /* the unpacking's */
    int64_t rows, columns;
    const struct source_scheme *scheme;
    const struct unpacking *unpacking; /* the folder's, except for a table that stays as released */
};

struct packed_folder {
    char *path;
    json_t *quantization; /* its quantization_config, or NULL */
    const struct unpacking *unpacking;
    void *details; /* the unpacking's, to be freed with free */
    struct checkpoint stored;
    struct packed_tensor *packed;
    int64_t count, capacity;
    struct source_scheme schemes[MOST_SOURCE_SCHEMES];
    int scheme_count;
};

/* What `find` fills in. */
struct found_matrix {
    struct packed_tensor packed; /* it comes with every tensor NONE */
    struct source_scheme scheme; /* without a name, if the grid says all */
    char stem[TENSOR_NAME_ROOM];
    bool bare; /* as floats it is named `stem`, without ".weight" */
};

/* Rows of one slab, to be read as f32 values if that is set, and else as codes. */
struct packed_request {
    int64_t slab, first_row, rows;
    float *values;
    struct code_rows codes;
    const struct position *pieces; /* for an unpacking: where the packed_tensor's tensors start */
};

struct unpacking {
    const char *methods;    /* globs for quant_method, which spaces separate */
    bool has_settings;      /* all other tensors of a module but its bias describe its storage */
    enum input_kind inputs; /* of all quantized modules, without find_inputs */
    /* Optional. Checks the config, and may set the details. */
    enum quench_status (*read_config)(struct packed_folder *folder, struct quench_error *error);
    /* Sets packed.tensors[0] to `tensor` if that holds codes, and checks all that `read` needs. */
    enum quench_status (*find)(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error);
    /* Safe from several threads. */
    enum quench_status (*read)(const struct packed_folder *folder,
                               const struct packed_tensor *packed, struct packed_request request,
                               struct quench_error *error);
    /* Optional. The grid to which a server rounds the inputs, or why quench cannot do the same. */
    enum quench_status (*find_inputs)(const struct packed_folder *folder,
                                      const struct packed_tensor *packed, const char *stem,
                                      struct input_grid *inputs, struct quench_error *error);
    /* Optional. From the config alone: the module's tensors, and *count is 0 if it is kept. */
    enum quench_status (*predict)(const struct packed_folder *folder,
                                  const struct quench_module *module, struct stored_tensor *tensors,
                                  int *count, struct quench_error *error);
};

/* FP8 and FP4 codes beside their scales: the quant_methods fp8, mxfp4 and modelopt, or none. */
extern const struct unpacking scaled_unpacking;

/* Reads how the model in `path` says that it is quantized. Close *result whatever the outcome. */
enum quench_status packed_folder_open(const char *path, const json_t *config,
                                      struct packed_folder **result, struct quench_error *error);
void packed_folder_close(void *context);
/* If anything in the checkpoint is quantized, takes it, and leaves a view in its place. */
enum quench_status packed_folder_unpack(struct packed_folder *folder, struct checkpoint *checkpoint,
                                        struct quench_error *error);
/* The tensors of the quantized form of `plain`, a model whose own were derived. */
enum quench_status packed_folder_predict(const struct packed_folder *folder,
                                         const struct quench_model *plain,
                                         struct checkpoint *checkpoint, struct quench_error *error);

/* NULL unless that tensor of the view must be decoded. */
static inline const struct packed_tensor *packed_of(const struct packed_folder *folder,
                                                    const struct checkpoint *view, int tensor)
{
    return checkpoint_decodes(view, tensor) ? &folder->packed[-1 - view->tensors[tensor].origin]
                                            : NULL;
}

/* Rows of a module that lies in the tensor as it does in its own. */
enum quench_status packed_read_module(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      const struct module *module, struct packed_request request,
                                      struct quench_error *error);
/* Wraps the weights of the model whose checkpoint is the folder's view. */
struct weight_source weights_unpacked(const struct weight_source *inner,
                                      const struct packed_folder *folder);

/* ---- For unpackings ---- */

static inline const struct tensor *packed_piece(const struct packed_folder *folder, int tensor)
{
    return &folder->stored.tensors[tensor];
}

/* If the tensor's name ends so, makes it the codes, and the rest of the name the stem. */
bool packed_take_codes(const struct packed_folder *folder, int tensor, const char *suffix,
                       struct found_matrix *found);
/* The tensor named `stem` and then `suffix`, which sorts close to the tensor `near`; or NONE. */
int packed_find(const struct packed_folder *folder, int near, const char *stem, const char *suffix);
/* The same for one that the matrix cannot do without, which becomes its `piece`. */
enum quench_status packed_need(const struct packed_folder *folder, struct found_matrix *found,
                               int piece, const char *suffix, struct quench_error *error);
/* Fails unless `fits`, saying that the tensor does not go with the others. */
enum quench_status packed_require(const struct packed_folder *folder, int tensor, bool fits,
                                  struct quench_error *error);
/* An optional I32 tensor that gives each column's group. */
enum quench_status packed_find_column_groups(const struct packed_folder *folder,
                                             struct found_matrix *found, int piece,
                                             const char *suffix, struct quench_error *error);
/* A module's fixed scale for its inputs. */
enum quench_status packed_read_input_scale(const struct packed_folder *folder, int tensor,
                                           float *scale, struct quench_error *error);
/* Fails if the config has something under `key`, which would say how the weights are rotated. */
enum quench_status packed_refuse_rotation(const struct packed_folder *folder, const char *key,
                                          struct quench_error *error);
/* Of a tensor that holds floats. */
enum element packed_element(const struct packed_folder *folder, int tensor);

bool tensor_has_shape(const struct tensor *tensor, int64_t rows, int64_t columns);
/* Whether its type is an enum element. */
bool tensor_holds_floats(const struct tensor *tensor);

#endif
