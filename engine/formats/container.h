/* A container is a file format. Each is a row of one table. */
#ifndef QUENCH_FORMATS_CONTAINER_H
#define QUENCH_FORMATS_CONTAINER_H

#include "engine/base/notes.h"
#include "engine/base/permutation.h"
#include "engine/formats/layout.h"

/* Consecutive rows of one module, as a method leaves them. See quantize_op. */
struct quantized_rows {
    int64_t first_row, rows; /* first_row is a multiple of ROW_ALIGNMENT */
    const uint8_t *codes;    /* [rows, columns] */
    const float *scales;     /* [rows, groups] */
    const float *zeros;      /* [rows, groups] */
    const float *units;      /* [rows, grid_unit_count] */
};

/* Some containers pack down the rows. Only a module's last rows may end off this multiple. */
enum { ROW_ALIGNMENT = 64 };

/* An output with its files open: one being written, or a finished one being read. */
struct output {
    const struct container *container;
    const struct qconfig *qconfig;
    struct layout layout;
    char *folder;
    struct file *files; /* as the layout's */
};

struct container {
    const char *name;
    const char *title;       /* optional: ends the name of any repository of such outputs */
    const char *hub_library; /* optional: the hub offers that library's commands */
    const char *default_scheme;
    const char *const *usual_schemes; /* fewest bits first; ends with NULL */
    int64_t usual_group;              /* the largest that GROUP_AUTOMATIC becomes; 0 for 128 */
    bool bare_files; /* the output is its files, beside each other, and not a folder of them */
    bool
        decoder_only; /* extras are dropped, but see holds_extra; the base scheme is for all else */
    bool decoded;     /* rounded weights are stored as floats, so no scheme changes the size */
    bool reads_as_grid; /* read_rows gives exactly grid_weight, so a card may decode in its place */
    bool joins_tensor_scales; /* its servers keep one for the modules that they join */
    bool wants_groups;        /* some loader misreads a scale for each row beside groups */

    /* Any letter case. May leave the group GROUP_AUTOMATIC. */
    enum quench_status (*parse_scheme)(const struct quench_model *model, const char *text,
                                       struct scheme *scheme, struct quench_error *error);
    /* Renames a scheme after its grid was changed, or says why the container cannot hold it. */
    enum quench_status (*name_scheme)(struct scheme *scheme, struct quench_error *error);
    /* Whether the module can be stored so; if not, why, and the choices. */
    enum quench_status (*accepts)(const struct quench_model *model, int module,
                                  const struct scheme *scheme, struct quench_error *error);

    /* These three are for a format whose schemes are fixed types, and mixes of them. */
    /* Makes a parsed base scheme the mix of that name, or if `pure` the mix's main type. */
    void (*choose_mix)(struct scheme *base, bool pure);
    /* What a mix, or without mixes the base, gives a module. `informed`: there are statistics. */
    struct scheme (*mix_type)(const struct qconfig *qconfig, int module, const struct scheme *mix,
                              bool informed);
    /* The type that stands in for one that is not accepted. */
    struct scheme (*fallback)(const struct quench_model *model, int module,
                              const struct scheme *type);

    /* Optional. Whether the modules, each of which is accepted, can be stored together. */
    enum quench_status (*accepts_all)(const struct qconfig *qconfig, struct quench_error *error);
    /* Optional. Whether the module is kept unless a rule names it, by a fit too. */
    bool (*spares)(const struct quench_model *model, int module);
    /* Optional. Differs between qconfigs in which one scheme gives a module different bytes. */
    uint64_t (*edition)(const struct qconfig *qconfig);
    /* Optional. Whether the model's head is stored as its embedding, whatever the schemes are. */
    bool (*ties_head)(const struct quench_model *model);
    /* Optional, with decoder_only. Whether it holds that source tensor all the same. */
    bool (*holds_extra)(const struct qconfig *qconfig, int tensor);
    /* Optional. The order of the module's columns here, in which all calls below take them too. */
    struct permutation (*column_order)(const struct quench_model *model, int module);
    /* Optional. The size of the Hadamard blocks by which it would rotate the model, or why not. */
    enum quench_status (*rotation_block)(const struct quench_model *model, int64_t *block,
                                         struct quench_error *error);
    /* Optional. Adds what the user should know of the qconfig as a whole, refusals included. */
    void (*review)(const struct qconfig *qconfig, struct notes *notes);

    /* These two allocate nothing and are quick. A kept module has a NULL scheme. */
    int64_t (*module_bytes)(const struct quench_model *model, int module,
                            const struct scheme *scheme);
    struct layout_totals (*measure)(const struct qconfig *qconfig);
    /* Visits every tensor of the output. Like those two, it reads no file. */
    void (*list_tensors)(const struct qconfig *qconfig, quench_tensor_visitor *visit,
                         void *context);

    enum quench_status (*lay_out)(const struct qconfig *qconfig, struct layout *layout,
                                  struct quench_error *error);
    void (*free_details)(void *details);

    /* Headers, index, config and side files. May be repeated; it leaves tensor data alone. */
    enum quench_status (*write_frame)(const struct output *output, struct quench_error *error);
    /* Fills every piece of a module, once all its rows have come. */
    enum quench_status (*write_rows)(const struct output *output, int module,
                                     const struct quantized_rows *rows, struct quench_error *error);
    /* The same with each group as a row, in the groups' order. Only grids with free zeros need it.
     */
    enum quench_status (*write_groups)(const struct output *output, int module,
                                       const struct quantized_rows *groups,
                                       struct quench_error *error);
    /* In place of rows, in an importance matrix: the module's summed squared inputs, [columns]. */
    enum quench_status (*write_squares)(const struct output *output, int module, const float *sums,
                                        int64_t tokens, struct quench_error *error);
    /* With static inputs: the piece of a module that holds their scale. Reading fills that in. */
    enum quench_status (*write_inputs)(const struct output *output, int module,
                                       const struct input_grid *inputs, struct quench_error *error);
    enum quench_status (*read_inputs)(const struct output *output, int module,
                                      struct input_grid *inputs, struct quench_error *error);
    /* Optional. The KV cache's scales, from what calibration saw in each of the layers. */
    enum quench_status (*write_cache_scales)(const struct output *output,
                                             const struct quench_similarity *layers,
                                             struct quench_error *error);
    /* All tensor data outside the quantized modules, if any can be. May be repeated. */
    enum quench_status (*write_rest)(const struct output *output,
                                     const struct quench_observer *observer,
                                     struct quench_error *error);
    /* Any rows of a quantized module, decoded: f32 [rows, columns]. */
    enum quench_status (*read_rows)(const struct output *output, int module, int64_t first_row,
                                    int64_t rows, float *values, struct quench_error *error);
};

/* The files that hold the docs of an output that is a folder. */
extern const char *const DOC_FILES[DOC_COUNT];

/* No call above takes more working memory than this, besides layout_totals.table_bytes. */
enum { CONTAINER_WORKING_BYTES = 2 << 20 };

/* In any letter case; NULL if there is none. */
const struct container *container_find(const char *name);
/* Whether outputs of the format with that name are models, as importance matrices are not. */
bool format_holds_model(const char *name);
/* NULL past the last. The first is the default. */
const struct container *container_at(int index);
/* The choices of options that only one format has: GGUF's types, and MLC's chat formats. */
const char *tensor_type_at(int index);
const char *conv_template_at(int index);
/* Whether something lies where the output at `path` would go. */
bool output_taken(const struct container *container, const char *path);

/*
 * Lays the qconfig out in `folder`, creates what files are missing, gives each its full size and
 * writes the frame. Data already there stays. On failure nothing is left to close.
 */
enum quench_status output_open(struct output *output, const struct container *container,
                               const struct qconfig *qconfig, const char *folder,
                               struct quench_error *error);
void output_close(struct output *output);
enum quench_status output_sync(const struct output *output, struct quench_error *error);

#endif
