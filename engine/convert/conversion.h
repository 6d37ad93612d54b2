/* The task that quantizes a model: every module that a qconfig names and that is not finished. */
#ifndef QUENCH_CONVERT_CONVERSION_H
#define QUENCH_CONVERT_CONVERSION_H

#include "engine/formats/imatrix.h"
#include "engine/formats/output_adapter.h"
#include "engine/formats/repack.h"

#include "engine/pipeline/snapshot.h"
#include "engine/quant/method.h"

/*
 * Whoever keeps a conversion's progress. Failures stick to the worker or are returned. Any worker
 * may call, from its own thread, but for what is said to be the lead's.
 */
struct recorder {
    /* Optional: comes before each access to a module's bytes in the output. */
    enum quench_status (*reach)(void *context, int module, bool writing,
                                struct quench_error *error);
    /* The module's bytes are all written. */
    enum quench_status (*record)(void *context, int module,
                                 const struct quench_module_result *result,
                                 struct quench_error *error);
    /* The lead's: whether to keep the activations now, and if so, the keeping. */
    bool (*wants)(void *context, const struct snapshot *snapshot);
    void (*keep)(void *context, const struct snapshot *snapshot);
    /* Fills in the activations of the resume point that the conversion starts from. */
    void (*restore)(void *context, const struct snapshot *snapshot);
    /* The lead's. */
    enum quench_status (*compare)(void *context, const struct quench_similarity *similarity,
                                  struct quench_error *error);
    void *context;
};

struct conversion {
    const struct qconfig *qconfig;
    const struct container *container;
    const struct method *method;
    double damp;
    const struct imatrix *imatrix; /* the statistics, if they come from a file */
    bool calibrated;               /* some module is, so each layer's similarity is measured too */
    bool writes_squares;           /* the output is an imatrix: nothing is quantized */
    bool tied; /* the output's embedding is its head too, and is calibrated as that */

    /* As the walk finds them. A team's workers decide alike only if they stay so until its end. */
    bool *compared;            /* for each layer; NULL with `finished` */
    bool *finished;            /* for each module; NULL while counting a conversion not yet begun */
    struct resume_point start; /* {0} for the beginning */

    /* Not needed for counting: */
    float input_peak; /* in a stage's own copy: the largest input, for static scales */
    const struct output *output;
    const struct output_adapter *adapter;
    struct recorder recorder;

    struct writer *writer; /* optional, and only in a worker's own copy: see writer.h */
};

/* First the modules that need no data, then those that calibration meets. */
struct pipeline_task conversion_task(struct conversion *conversion);

static inline bool conversion_is_tied_embedding(const struct conversion *conversion, int module)
{
    return conversion->tied && module == conversion->qconfig->model->decoder->embedding;
}

/* The module whose bytes hold the weights of one that a stage names. */
static inline int conversion_stored_module(const struct conversion *conversion, int module)
{
    const struct decoder *decoder = conversion->qconfig->model->decoder;
    return conversion->tied && module == decoder->head ? decoder->embedding : module;
}

/* Whether the module keeps the codes that it has in the source, whatever the method. */
static inline bool conversion_repacks(const struct conversion *conversion, int module)
{
    return repack_keeps_codes(conversion->container, conversion->qconfig, module);
}

/* Whether the module or its input scale comes from calibration, and so depends on all before it. */
static inline bool conversion_calibrates(const struct conversion *conversion, int module)
{
    const struct quench_model *model = conversion->qconfig->model;
    const struct quench_module *about = &model->modules[module].about;
    const struct scheme *scheme = qconfig_scheme(conversion->qconfig, module);
    return (module_has_inputs(model, about) || conversion_is_tied_embedding(conversion, module)) &&
           ((scheme && scheme->static_inputs) ||
            (conversion->method->forward_passes > 0 && !conversion_repacks(conversion, module)));
}

/* The resume point at which a calibrated module is quantized. */
struct resume_point conversion_resume_point(const struct quench_model *model, int module);

/* The scheme that the module still has to be given, or NULL. */
static inline const struct scheme *conversion_pending(const struct conversion *conversion,
                                                      int module)
{
    if (conversion->finished && conversion->finished[module])
        return NULL;
    return qconfig_scheme(conversion->qconfig, module);
}

/* The same for a module that a stage names, if the method is to round it. */
static inline const struct scheme *conversion_unsolved(const struct conversion *conversion,
                                                       int module)
{
    module = conversion_stored_module(conversion, module);
    return conversion_repacks(conversion, module) ? NULL : conversion_pending(conversion, module);
}

static inline bool conversion_comparison_pending(const struct conversion *conversion, int layer)
{
    return conversion->calibrated && !(conversion->compared && conversion->compared[layer]);
}

/* Whether it sums squared inputs in the original model, and so never decodes a weight. */
static inline bool conversion_is_imatrix(const struct conversion *conversion)
{
    return conversion->method->statistic == STATISTIC_SQUARES;
}

/* Whether nothing that is still to be done lies before that point. */
bool conversion_can_start_at(const struct conversion *conversion, struct resume_point start);
/* Blocks are formed in the output's order of columns, so all of a conversion's work is in that. */
struct permutation conversion_column_order(const struct conversion *conversion, int module);
/* The source's weights, in that order. */
struct weight_source conversion_source(const struct conversion *conversion);
/* Those that are to be quantized: the same, and then rotated. */
struct weight_source conversion_targets(const struct conversion *conversion);
/* The source's in that order, but for the quantized ones, which are decoded from the output and
 * round their inputs. */
struct weight_source conversion_weights(const struct conversion *conversion);
/* To be called before each writing to a module's bytes in the output. */
void conversion_reach(const struct conversion *conversion, struct worker *worker, int module);
/* Writes the scale of the module's inputs, from input_peak, if its scheme has a static one. */
void conversion_write_inputs(const struct conversion *conversion, struct worker *worker,
                             int module);

#endif
