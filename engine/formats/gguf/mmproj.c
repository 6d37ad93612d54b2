#include "engine/formats/gguf/mmproj.h"

#include <math.h>
#include <string.h>

#include "engine/base/folder.h"
#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/formats/gguf/mixes.h"
#include "engine/formats/gguf/towers.h"
#include "engine/model/files.h"
#include "engine/model/settings.h"
#include "engine/text/tokenizer.h"
#include "engine/text/tokenizer/settings.h"

enum { COLOURS = 3, MOST_BLOCKS = 1024 };

struct tower_sizes {
    int64_t width, mlp_width, blocks, heads, patch, image;
};

struct source {
    struct gguf_writer *writer;
    const struct quench_model *model;
    const struct projector *row;
    const json_t *vision, *audio; /* their configs; the latter is optional */
    json_t *processor;
};

/* One of llama.cpp's projector types. */
struct projector {
    const char *wrappers; /* model types, as globs */
    const char *type;
    void (*put_own)(const struct source *source, struct tower_sizes *sizes);
    struct tower_sizes sizes; /* transformers' defaults */
    double epsilon;
    double mean[COLOURS], deviation[COLOURS]; /* as published, for a model without those files */
    const char *audio_type;
    bool silu;         /* whatever hidden_act says */
    bool no_processor; /* its releases have no preprocessor_config.json */
};

static int64_t size_of(const json_t *config, const char *keys, int64_t absent)
{
    const json_t *size = config_first(config, keys);
    return json_is_number(size) ? (int64_t)fmin(fmax(json_number_value(size), 0), LARGEST_SETTING)
                                : absent;
}

static void put_flag(const struct source *source, const char *key)
{
    gguf_put_integer(source->writer, key, KIND_BOOL, true);
}

static void put_qwen(const struct source *source, struct tower_sizes *sizes)
{
    const json_t *stacked = json_object_get(source->vision, "deepstack_visual_indexes");
    double positions = (double)size_of(source->vision, "num_position_embeddings", 2304);
    sizes->image = (int64_t)(sqrt(positions) * (double)sizes->patch);
    gguf_put_u32(source->writer, "vision.spatial_merge_size",
                 size_of(source->vision, "spatial_merge_size", 2));
    gguf_put_array(source->writer, "vision.is_deepstack_layers", KIND_BOOL, sizes->blocks);
    for (int64_t block = 0; block < sizes->blocks; block++) {
        bool listed = false;
        for (size_t i = 0; i < json_array_size(stacked); i++)
            listed |= json_integer_value(json_array_get(stacked, i)) == block;
        gguf_put_bytes(source->writer, &listed, 1);
    }
}

static void put_smolvlm(const struct source *source, struct tower_sizes *sizes)
{
    gguf_put_u32(source->writer, "vision.projector.scale_factor",
                 size_of(source->model->config, "scale_factor", 2));
    gguf_put_u32(source->writer, "vision.preproc_image_size",
                 size_of(json_object_get(source->processor, "size"), "longest_edge", sizes->image));
}

/* Patches are pooled in squares, of 4 by 4 unless this says otherwise. */
static void put_gemma3(const struct source *source, struct tower_sizes *sizes)
{
    double tokens = (double)size_of(source->model->config, "mm_tokens_per_image", 256);
    int64_t side = sizes->image / max64(sizes->patch * (int64_t)sqrt(tokens), 1);
    if (side > 0 && side != 4)
        gguf_put_u32(source->writer, "vision.projector.scale_factor", side);
}

static void put_pixtral(const struct source *source, struct tower_sizes *sizes)
{
    (void)sizes;
    if (strcmp(source->model->info.architecture, "mistral3") == 0)
        gguf_put_u32(source->writer, "vision.spatial_merge_size",
                     size_of(source->model->config, "spatial_merge_size", 2));
}

/* It has an embedding of patches, and no blocks. */
static void put_gemma4_unified(const struct source *source, struct tower_sizes *sizes)
{
    sizes->width = size_of(source->vision, "mm_embed_dim", sizes->width);
}

/* It takes images of any size, and llama.cpp warms up with this one. */
static void put_deepseek(const struct source *source, struct tower_sizes *sizes)
{
    int64_t ratio = size_of(source->vision, "downsample_ratio", 3);
    sizes->image = 16 * min64(ratio * sizes->patch, LARGEST_SETTING);
    gguf_put_u32(source->writer, "vision.projector.scale_factor", ratio);
    gguf_put_u32(source->writer, "vision.image_min_pixels",
                 size_of(source->vision, "min_pixels", 295936));
}

#define HALVES                                                                                     \
    .mean = {0.5, 0.5, 0.5},                                                                       \
    {                                                                                              \
        0.5, 0.5, 0.5                                                                              \
    }
#define UNSCALED .deviation = {1, 1, 1}

static const struct projector PROJECTORS[] = {
    {"qwen3_vl* qwen3_5* qwen4_exp",
     "qwen3vl_merger",
     put_qwen,
     {1152, 4304, 27, 16, 16, 0},
     1e-6,
     HALVES},
    {"idefics3 smolvlm", "idefics3", put_smolvlm, {1152, 3072, 12, 16, 32, 224}, 1e-6, HALVES},
    {"gemma3", "gemma3", put_gemma3, {768, 3072, 12, 12, 16, 224}, 1e-6, HALVES},
    {"gemma4", "gemma4v", NULL, {768, 3072, 16, 12, 16, 224}, 1e-6, UNSCALED, "gemma4a"},
    {"gemma4_unified",
     "gemma4uv",
     put_gemma4_unified,
     {3840, 0, 0, 0, 16, 224},
     1e-6,
     UNSCALED,
     "gemma4ua"},
    {"mistral3 llava",
     "pixtral",
     put_pixtral,
     {1024, 4096, 24, 16, 16, 1024},
     1e-5,
     .mean = {0.48145466, 0.4578275, 0.40821073},
     {0.26862954, 0.26130258, 0.27577711}},
    {"deepseek_v41",
     "deepseek41v",
     put_deepseek,
     {1024, 2816, 32, 16, 14, 0},
     1e-6,
     HALVES,
     .silu = true,
     .no_processor = true},
};

/* llama.cpp takes these for granted in DeepSeek's tower. */
static bool has_usual_limits(const json_t *vision)
{
    return size_of(vision, "max_image_tokens", 1024) == 1024 &&
           size_of(vision, "rope_theta", 10000) == 10000 && !config_first(vision, "max_wh_ratio");
}

static const struct projector *projector_of(const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    const json_t *vision = json_object_get(model->config, "vision_config");
    if (!json_is_object(vision) || qconfig->drops[EXTRA_TOWER] || !gguf_family_of(model) ||
        (strcmp(model->info.architecture, "llava") == 0 &&
         strcmp(steps_string(vision, "model_type", ""), "pixtral") != 0) ||
        (strcmp(model->info.architecture, "deepseek_v41") == 0 && !has_usual_limits(vision)))
        return NULL;
    for (int i = 0; i < COUNT_OF(PROJECTORS); i++)
        if (name_matches(model->info.architecture, PROJECTORS[i].wrappers))
            return &PROJECTORS[i];
    return NULL;
}

/* That of the model, if the model is unquantized. */
static enum gguf_type type_of(const struct qconfig *qconfig)
{
    const struct mix *mix = mix_find(qconfig->base_name);
    return mix && gguf_traits(mix->type)->block == 1 ? mix->type
                                                     : gguf_sixteen_bits(qconfig->model);
}

bool mmproj_holds(const struct qconfig *qconfig, int tensor)
{
    return tower_has(qconfig->model, tensor) && projector_of(qconfig);
}

enum quench_status mmproj_visit(const struct qconfig *qconfig, content_visitor *visit,
                                void *context, struct quench_error *error)
{
    return projector_of(qconfig)
               ? tower_visit(qconfig->model, type_of(qconfig), visit, context, error)
               : QUENCH_OK;
}

/* ---- Keys ---- */

static void put_colours(const struct source *source, const char *key, const double usual[COLOURS])
{
    const json_t *given = config_first(source->processor, strchr(key, '.') + 1);
    gguf_put_array(source->writer, key, KIND_F32, COLOURS);
    for (size_t i = 0; i < COLOURS; i++) {
        const json_t *one = json_is_array(given) ? json_array_get(given, i) : given;
        gguf_put_bytes(source->writer,
                       &(float){(float)(json_is_number(one) ? json_number_value(one) : usual[i])},
                       4);
    }
}

static struct tower_sizes read_sizes(const json_t *config, struct tower_sizes usual)
{
    return (struct tower_sizes){
        size_of(config, "hidden_size audio_embed_dim", usual.width),
        size_of(config, "intermediate_size", usual.mlp_width),
        min64(size_of(config, "num_hidden_layers depth", usual.blocks), MOST_BLOCKS),
        size_of(config, "num_attention_heads num_heads", usual.heads),
        size_of(config, "patch_size", usual.patch),
        size_of(config, "image_size", usual.image)};
}

static void put_sizes(const struct source *source, const json_t *config, struct tower_sizes sizes)
{
    struct gguf_writer *writer = source->writer;
    const json_t *epsilon = config_first(config, "layer_norm_eps");
    gguf_put_u32(writer, "projection_dim", source->model->decoder->hidden_size);
    gguf_put_u32(writer, "embedding_length", sizes.width);
    gguf_put_u32(writer, "feed_forward_length", sizes.mlp_width);
    gguf_put_u32(writer, "block_count", sizes.blocks);
    gguf_put_u32(writer, "attention.head_count", sizes.heads);
    gguf_put_f32(writer, "attention.layer_norm_epsilon",
                 epsilon ? json_number_value(epsilon) : source->row->epsilon);
}

static void put_audio(const struct source *source)
{
    bool blocks = source->row->sizes.blocks > 0;
    struct tower_sizes sizes =
        read_sizes(source->audio, blocks ? (struct tower_sizes){1024, .blocks = 12, 8}
                                         : (struct tower_sizes){.width = 640});
    sizes.mlp_width = blocks ? 4 * sizes.width : 0;
    source->writer->prefix = "clip";
    put_flag(source, "has_audio_encoder");
    source->writer->prefix = "clip.audio";
    gguf_put_text(source->writer, "projector_type", source->row->audio_type);
    gguf_put_u32(source->writer, "num_mel_bins", size_of(source->audio, "input_feat_size", 128));
    put_sizes(source, source->audio, sizes);
}

static void put_clip(const struct source *source)
{
    struct gguf_writer *writer = source->writer;
    const struct projector *row = source->row;
    struct tower_sizes sizes = read_sizes(source->vision, row->sizes);
    writer->prefix = "clip";
    put_flag(source, "has_vision_encoder");
    gguf_put_text(writer, row->audio_type ? "vision.projector_type" : "projector_type", row->type);
    put_flag(source,
             row->silu || strcmp(steps_string(source->vision, "hidden_act", ""), "silu") == 0
                 ? "use_silu"
                 : "use_gelu");
    put_colours(source, "vision.image_mean", row->mean);
    put_colours(source, "vision.image_std", row->deviation);
    if (row->put_own)
        row->put_own(source, &sizes);
    writer->prefix = "clip.vision";
    gguf_put_u32(writer, "image_size", sizes.image);
    gguf_put_u32(writer, "patch_size", sizes.patch);
    put_sizes(source, source->vision, sizes);
    if (row->audio_type && source->audio)
        put_audio(source);
}

/* transformers now saves the image processor's settings inside the processor's. NULL without any.
 */
static enum quench_status read_processor(const struct quench_model *model, json_t **processor,
                                         struct quench_error *error)
{
    json_t *outer;
    TRY(model_file_tree(model, "processor_config.json", &outer, error));
    *processor = json_incref(config_first(outer, "image_processor"));
    json_decref(outer);
    return *processor ? QUENCH_OK
                      : model_file_tree(model, "preprocessor_config.json", processor, error);
}

enum quench_status mmproj_put_keys(struct gguf_writer *writer, const struct qconfig *qconfig)
{
    const struct quench_model *model = qconfig->model;
    struct source source = {writer, model, projector_of(qconfig),
                            config_first(model->config, "vision_config"),
                            .audio = config_first(model->config, "audio_config")};
    TRY(read_processor(model, &source.processor, writer->error));
    writer->prefix = "general";
    gguf_put_text(writer, "architecture", "clip");
    gguf_put_text(writer, "type", "mmproj");
    gguf_put_u32(writer, "file_type", mix_find(gguf_traits(type_of(qconfig))->name)->file_type);
    gguf_put_u32(writer, "quantization_version", GGUF_QUANTIZATION_VERSION);
    put_clip(&source);
    writer->prefix = NULL;
    json_decref(source.processor);
    return QUENCH_OK;
}

enum quench_status mmproj_complete(const struct quench_model *model, struct content *content,
                                   struct quench_error *error)
{
    if (strcmp(content->tensor.name, IMAGE_BREAK_TENSOR) != 0)
        return QUENCH_OK;
    struct tokenizer *tokenizer;
    TRY(tokenizer_open(model, &tokenizer, error));
    int64_t id = tokenizer_added_id(tokenizer, "[IMG_BREAK]");
    tokenizer_close(tokenizer);
    content->first = id * model->decoder->hidden_size;
    if (id < 0 || id >= model->decoder->vocabulary_size)
        return FAIL_INPUT(error,
                          "the mmproj file needs the token [IMG_BREAK], which the tokenizer lacks: "
                          "use the model's own, or leave the tower out with --rule "
                          "'re:.*(vision_tower|projector)=drop'");
    return QUENCH_OK;
}

void mmproj_review(const struct qconfig *qconfig, struct notes *notes)
{
    const struct quench_model *model = qconfig->model;
    int held = 0;
    while (held < model->checkpoint.tensor_count && !mmproj_holds(qconfig, held))
        held++;
    if (projector_of(qconfig) && !model->info.has_weights && held == model->checkpoint.tensor_count)
        notes_add(notes, QUENCH_NOTE,
                  "a run also writes the towers to an mmproj file, whose size config.json alone "
                  "does not tell");
    if (held == model->checkpoint.tensor_count)
        return;
    json_t *processor = NULL;
    struct quench_error error;
    enum quench_status status = read_processor(model, &processor, &error);
    notes->failed |= status != QUENCH_OK && status != QUENCH_BAD_INPUT;
    if (status == QUENCH_BAD_INPUT)
        notes_add(notes, QUENCH_REFUSAL, "%s", error.message);
    else if (!processor && model->info.has_weights && !projector_of(qconfig)->no_processor)
        notes_add(notes, QUENCH_WARNING,
                  "the model has no preprocessor_config.json, so the mmproj file scales colours as "
                  "its family's publisher does: add that file if this model differs");
    json_decref(processor);
}
