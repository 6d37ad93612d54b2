/*
 * The engine's one public header. The engine never prints or exits: a function that can fail
 * returns a status and fills `error`. Strings from an object live as long as it does, unless a
 * comment says that the caller frees them. Every *_close and *_free accepts NULL.
 */
#ifndef QUENCH_H
#define QUENCH_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* ---- Errors and sizes ---- */

/* The values are the program's exit codes. */
enum quench_status {
    QUENCH_OK = 0,
    QUENCH_FAILED = 1,
    QUENCH_BAD_INPUT = 2,
    QUENCH_NO_FIT = 3,
    QUENCH_STOPPED = 4, /* and resumable */
};

struct quench_error {
    enum quench_status status;
    char message[1024];
};

struct quench_size_text {
    char text[24];
};

/* "1.50 GiB" */
struct quench_size_text quench_format_size(int64_t bytes);
/* K, M, G, T and KiB... are binary; KB, MB... are decimal. */
enum quench_status quench_parse_size(const char *text, int64_t *bytes, struct quench_error *error);

struct quench_printable_text {
    char text[1024];
};

/* The text with control characters and bytes that are not UTF-8 as \xNN, cut short if need be. */
struct quench_printable_text quench_printable(const char *text);
/* Whether `candidate` is near enough to `typed` to suggest, and the nearest yet. Start at 0. */
bool quench_is_nearer(const char *typed, const char *candidate, int *nearness);

/* A file of at most `limit` bytes in UTF-8 or UTF-16, as UTF-8. The caller frees *text. */
enum quench_status quench_text_load(const char *path, int64_t limit, char **text,
                                    struct quench_error *error);

/* Told of slow work as it goes. Returning false ends the work with QUENCH_STOPPED. */
struct quench_observer {
    bool (*progress)(void *context, const char *what, int64_t done, int64_t total);
    void *context;
};

/* ---- Models ---- */

/* Immutable once open, so any thread may read it. */
struct quench_model;

enum quench_role {
    QUENCH_ROLE_EMBEDDING,
    QUENCH_ROLE_LAYER_EMBEDDING, /* Gemma's inputs for each layer: a table, and a projection */
    QUENCH_ROLE_LAYER_PROJECTION,
    QUENCH_ROLE_Q,
    QUENCH_ROLE_K,
    QUENCH_ROLE_V,
    QUENCH_ROLE_QKV,
    QUENCH_ROLE_Q_A, /* latent attention: down to the latent, and up again */
    QUENCH_ROLE_Q_B,
    QUENCH_ROLE_KV_A,
    QUENCH_ROLE_KV_B,
    QUENCH_ROLE_ATTENTION_GATE,
    QUENCH_ROLE_BETA, /* linear attention: how much a token writes, and how much the state decays */
    QUENCH_ROLE_ALPHA,
    QUENCH_ROLE_O,
    QUENCH_ROLE_GATE,
    QUENCH_ROLE_UP,
    QUENCH_ROLE_GATE_UP,
    QUENCH_ROLE_DOWN,
    QUENCH_ROLE_ROUTER,
    QUENCH_ROLE_SHARED_GATE, /* the one-row gate of a shared expert */
    QUENCH_ROLE_HEAD,
    QUENCH_ROLE_OTHER,
    QUENCH_ROLE_COUNT
};

enum quench_block {
    QUENCH_BLOCK_NONE,
    QUENCH_BLOCK_ATTENTION,
    QUENCH_BLOCK_MLP, /* a dense feed-forward block, and routers */
    QUENCH_BLOCK_EXPERTS,
    QUENCH_BLOCK_SHARED_EXPERT,
    QUENCH_BLOCK_LAYER_INPUT,
    QUENCH_BLOCK_COUNT
};

/* Its rows are looked up, not multiplied. */
static inline bool quench_role_is_table(enum quench_role role)
{
    return role == QUENCH_ROLE_EMBEDDING || role == QUENCH_ROLE_LAYER_EMBEDDING;
}

const char *quench_role_name(enum quench_role role);
const char *quench_block_name(enum quench_block block);

/* One weight matrix. Experts that are stored fused in 3-D are a module for each expert and role. */
struct quench_module {
    const char *name; /* the Hugging Face name without ".weight" */
    enum quench_role role;
    enum quench_block block;
    int layer;  /* -1 outside the layers; layer_count and up in prediction (MTP) layers */
    int expert; /* -1 unless a routed expert */
    int fused;  /* the first of the modules that servers join with this one, or its own index */
    int64_t rows, columns;
    const char *source_scheme; /* NULL unless the source is quantized: "MXFP4", "INT4-g32" */
    bool tied;                 /* a head that shares the embedding's weights */
    bool extra; /* outside the decoder (MTP, a vision tower): kept as it is unless a rule says */
};

struct quench_tensor {
    const char *name;
    const char *type; /* as safetensors spells it, or GGUF */
    int rank;
    const int64_t *shape;
    int64_t bytes;
};

struct quench_model_info {
    const char *source;       /* the hub id, or the folder's absolute path */
    const char *architecture; /* config.json's model_type */
    const char *type;         /* of most weights */
    const char *no_forward;   /* why calibration and eval cannot run; NULL if they can */
    bool has_weights;         /* false when the tensors are derived from config.json */
    int layer_count, expert_count, module_count, tensor_count;
    int64_t hidden_size, vocabulary_size;
    int64_t parameters; /* tied weights once, without MTP */
    int64_t bytes;
};

enum quench_fetch {
    QUENCH_FETCH_CONFIG,    /* enough to inspect and plan; weights are used only if already here */
    QUENCH_FETCH_TOKENIZER, /* that, and the tokenizer */
    QUENCH_FETCH_WEIGHTS,   /* everything: missing weights are an error */
};

/* `source` is a folder or a hub id. `observer` may be NULL. */
enum quench_status quench_model_open(const char *source, enum quench_fetch fetch,
                                     const struct quench_observer *observer,
                                     struct quench_model **result, struct quench_error *error);
void quench_model_close(struct quench_model *model);
const struct quench_model_info *quench_model_info(const struct quench_model *model);
/* In running order: embedding, layers (attention first, experts by number), head, extras. */
const struct quench_module *quench_model_module(const struct quench_model *model, int index);
struct quench_tensor quench_model_tensor(const struct quench_model *model, int index);

struct quench_gguf_name {
    char text[64];
};

/* Of the tensor that holds the module: "blk.3.ffn_down_exps". Empty if llama.cpp has none. */
struct quench_gguf_name quench_module_gguf_name(const struct quench_module *module);

enum { QUENCH_HISTOGRAM_BINS = 64 };

struct quench_weight_stats {
    int64_t count, non_finite;
    double min, max, mean, deviation, kurtosis;
    int64_t histogram[QUENCH_HISTOGRAM_BINS]; /* equal bins from min to max */
};

/* Reads the module's weights, so keep it off a thread that must stay responsive. */
enum quench_status quench_model_stats(const struct quench_model *model, int module,
                                      const struct quench_observer *observer,
                                      struct quench_weight_stats *stats,
                                      struct quench_error *error);

/* Calls `visit` with the id of each model in the hub cache. */
void quench_hub_cached(void (*visit)(void *context, const char *id), void *context);

/* Writes a random checkpoint with a tokenizer: a small llama, or one with the shapes of `like`. */
enum quench_status quench_sample_model_write(const char *folder, const struct quench_model *like,
                                             struct quench_error *error);

/* ---- GGUF files ---- */

struct quench_gguf;

/* No string is NULL, and what the file does not say is 0 or empty. */
struct quench_gguf_info {
    const char *source; /* the first part's path */
    const char *name, *architecture;
    const char *scheme, *type; /* the mix that the file claims; the type of most weights */
    const char *tokenizer, *pre_tokenizer;
    bool has_chat_template;
    int part_count, tensor_count, layer_count, expert_count;
    int64_t hidden_size, vocabulary_size;
    int64_t parameters, bytes;
    double bits_per_weight;
};

/* `path` is a file, any part of a split one, or the name that those parts derive from. */
bool quench_is_gguf(const char *path);
enum quench_status quench_gguf_open(const char *path, struct quench_gguf **result,
                                    struct quench_error *error);
void quench_gguf_close(struct quench_gguf *file);
const struct quench_gguf_info *quench_gguf_info(const struct quench_gguf *file);
/* By name, and with its shape outermost first. */
struct quench_tensor quench_gguf_tensor(const struct quench_gguf *file, int index);

/* ---- Text ---- */

/* As the recipe's keys calib, text-column, chat-format and encoding. All but the first may be NULL.
 */
struct quench_text {
    const char *sources; /* files and hub data sets, one on each line */
    const char *column, *chat_format, *encoding;
};

typedef void quench_row_visitor(void *context, const int32_t *ids, int64_t count);

/* Calls `row` once for a text file, or for each row. Only a chat's template adds a start token. */
enum quench_status quench_tokenize_text(const struct quench_model *model,
                                        const struct quench_text *text,
                                        const struct quench_observer *observer,
                                        quench_row_visitor *row, void *context,
                                        struct quench_error *error);

struct quench_collect_request {
    const char *server, *output;
    const char *key, *model, *extra_body; /* optional; the last is a JSON object */
    struct quench_text prompts;           /* without sources, the bundled ones */
    int64_t tokens, max_tokens, parallel, timeout_seconds;
};

/* What the output holds, and how many prompts this call left out. */
struct quench_collection {
    int64_t chats, tokens, new_chats;
    int64_t reasoning_chats, tool_calls, skipped;
    char model[256];
    struct quench_error first_skipped;
};

/* Appends a server's answers to the output until it has that many tokens or the prompts run out. */
enum quench_status quench_collect(const struct quench_collect_request *request,
                                  const struct quench_observer *observer,
                                  struct quench_collection *result, struct quench_error *error);

struct quench_token {
    int32_t id;
    const char *text; /* the characters that end in it; empty without a tokenizer */
    bool special;
};

struct quench_sample {
    int64_t length, token_count; /* in all, and of those that are listed */
    const struct quench_token *tokens;
};

/* The samples that a recipe would calibrate on, with the first tokens of the first ones. */
struct quench_preview {
    int64_t count, tokens, shortest, longest;
    int sample_count, note_count;
    const struct quench_sample *samples;
    const struct quench_note *notes;
};

struct quench_recipe;

/* Reads and may download the text, so keep it off a thread that must stay responsive. */
enum quench_status quench_preview_make(const struct quench_model *model,
                                       const struct quench_recipe *recipe,
                                       const struct quench_observer *observer,
                                       struct quench_preview **result, struct quench_error *error);
void quench_preview_free(struct quench_preview *preview);

/* How a number of calibration tokens is known. */
enum quench_basis {
    QUENCH_AT_MOST,   /* samples x seq-len: the text was not read */
    QUENCH_ESTIMATED, /* from its first rows, or without a tokenizer from its size */
    QUENCH_COUNTED,
};

/* {0} knows nothing. */
struct quench_token_count {
    enum quench_basis basis;
    int64_t tokens, longest;
};

/* ---- Recipes ---- */

/* A recipe key, which is also a command-line option. */
struct quench_option {
    const char *key;
    const char *value_name; /* NULL for a switch, whose values are "true" and "false" */
    const char *help;
};

/* These list a table, and give NULL past its end. */
const struct quench_option *quench_option_at(int index);
const char *quench_option_choice(const char *key, int index); /* methods, formats, servers */
const char *quench_preset_at(int index);
bool quench_server_takes(const char *server, const char *format);
/* A format's usual schemes, fewest bits first. */
const char *quench_scheme_at(const char *format, int index);
/* The one server that loads a scheme which the format's usual server does not; else NULL. */
const char *quench_scheme_server(const char *format, const char *scheme);

/* Both give NULL when memory runs out. */
struct quench_recipe *quench_recipe_new(void);
struct quench_recipe *quench_recipe_copy(const struct quench_recipe *recipe);
/*
 * `source` is a YAML file or a preset's name; or, to be imported, llm-compressor's recipe or a
 * quantized checkpoint. Plans warn of what an import could not carry over.
 */
enum quench_status quench_recipe_load(const char *source, struct quench_recipe **result,
                                      struct quench_error *error);
/* Whether the file is a recipe of quench's own, which saving may replace. */
bool quench_is_recipe_file(const char *path);
enum quench_status quench_recipe_parse(const char *yaml, struct quench_recipe **result,
                                       struct quench_error *error);
void quench_recipe_free(struct quench_recipe *recipe);

/* A NULL value restores the default. A refused value leaves the recipe as it was. */
enum quench_status quench_recipe_set(struct quench_recipe *recipe, const char *key,
                                     const char *value, struct quench_error *error);
/* The value in force, a default included; NULL if there is none. */
const char *quench_recipe_get(const struct quench_recipe *recipe, const char *key);

/* Rules are numbered in the order they are tried: the ignores, then the others. */
struct quench_rule {
    const char *pattern; /* an exact module name, a glob, or "re:" and a regular expression */
    const char *scheme;  /* NULL to ignore; "drop" leaves an extra module out of the output */
    bool optional;       /* as in presets: matching nothing is no error */
};

int quench_recipe_rule_count(const struct quench_recipe *recipe);
struct quench_rule quench_recipe_rule(const struct quench_recipe *recipe, int index);
/* Adds the rule as near to `index` as its kind allows. A bad pattern is refused. */
enum quench_status quench_recipe_insert_rule(struct quench_recipe *recipe, int index,
                                             struct quench_rule rule, struct quench_error *error);

/* As the options --tensor-type, --tensor-type-file and --custom-q. */
enum quench_type_list { QUENCH_ONE_TYPE, QUENCH_TYPE_FILE, QUENCH_CUSTOM_Q };

/* Adds a rule for each REGEX=TYPE at *index, which moves past them. "#" hides the rest of a line.
 */
enum quench_status quench_recipe_insert_types(struct quench_recipe *recipe, int *index,
                                              const char *text, enum quench_type_list kind,
                                              struct quench_error *error);
/* Changes a rule and keeps its comments. It moves only if its kind changes. */
enum quench_status quench_recipe_replace_rule(struct quench_recipe *recipe, int index,
                                              struct quench_rule rule, struct quench_error *error);
/* Its comments come back if its pattern is inserted into the same recipe again. */
void quench_recipe_remove_rule(struct quench_recipe *recipe, int index);
/* Moves a rule, with its comments, as near to `to` as its kind allows; returns where it went. */
int quench_recipe_move_rule(struct quench_recipe *recipe, int from, int to);

/* YAML with the comments it was loaded with. The caller frees; NULL when memory runs out. */
char *quench_recipe_yaml(const struct quench_recipe *recipe);
/* The options that rebuild the recipe, quoted for a shell. The caller frees. */
char *quench_recipe_arguments(const struct quench_recipe *recipe);
/* Saving replaces only a recipe, and none inside an output. The check tells so before long work. */
enum quench_status quench_recipe_check_path(const char *path, struct quench_error *error);
enum quench_status quench_recipe_save(const struct quench_recipe *recipe, const char *path,
                                      struct quench_error *error);

/* Sets matches[i] for each module i that the pattern matches, and clears the others. */
enum quench_status quench_pattern_match(const struct quench_model *model, const char *pattern,
                                        bool *matches, struct quench_error *error);

enum quench_membership { QUENCH_MEMBER_OUT, QUENCH_MEMBER_IN, QUENCH_MEMBER_EITHER };

/* Pieces of globs, which the caller frees; NULL when memory runs out. The first is "{0-2,9}". */
char *quench_glob_numbers(const uint8_t *memberships, int count);
char *quench_glob_literal(const char *text, size_t length);

/* ---- Plans ---- */

/* What a run may use. It never changes the bytes written. {0} gives the defaults. */
struct quench_resources {
    const char *device; /* "auto", "cpu", "cuda:0,cuda:1" */
    int64_t max_ram, max_vram;
    int threads;
    const char *scratch; /* by default beside the output */
    bool no_reuse;
};

/* RAM that the front end holds for itself. Every later plan and job of this process counts it. */
void quench_reserve_ram(int64_t bytes);

enum quench_use {
    QUENCH_USE_WEIGHTS,
    QUENCH_USE_HESSIANS,
    QUENCH_USE_ACTIVATIONS,
    QUENCH_USE_WORKSPACE,
    QUENCH_USE_OVERHEAD, /* program, threads, tensor tables, tokenizer */
    QUENCH_USE_COUNT
};

struct quench_memory {
    const char *phase; /* the worst one */
    int64_t total;
    int64_t by_use[QUENCH_USE_COUNT];
};

struct quench_plan_summary {
    const char *method, *format, *scheme; /* in force, with defaults and group size resolved */
    const char *scheme_label; /* that scheme, unless rules change it: theirs, or "mixed" */
    const char *device;
    bool calibrated;
    bool fits, disk_fits;    /* the first is of RAM and VRAM */
    int card_count, threads; /* of this process */
    int worker_count, rank_count;
    int64_t calibration_tokens;
    enum quench_basis token_basis; /* unless counted, memory and disk allow for tokens_asked */
    int64_t tokens_asked;
    int64_t ram_budget, vram_budget;
    int64_t min_ram_bytes, ram_peak_bytes, vram_peak_bytes;
    int64_t team_ram_bytes; /* of all ranks together */
    int64_t hessian_peak_bytes;
    int64_t hessian_per_module_bytes;   /* with one Hessian for each module of a layer, all alive */
    int64_t scratch_bytes;              /* spilled activations */
    int64_t disk_bytes;                 /* output, scratch and checkpoints together */
    int64_t output_disk_bytes;          /* the same without scratch that goes to another disk */
    int64_t disk_free_bytes;            /* on the output's disk; -1 if unknown */
    int64_t output_bytes, tensor_count; /* 0 if a refusal leaves no layout */
    int64_t side_file_bytes; /* tokenizer, templates and the like, besides output_bytes */
    int64_t adapter_bytes;   /* tensor data of the emitted adapter, besides output_bytes */
    double bits_per_weight;
    double seconds;
    const char *speed_of; /* the card whose speed that rests on; NULL for the CPU */
    bool speed_measured;  /* here; else it is what is assumed of that model */
    const char *strategy; /* where the data lives, in words */
    int worst_layer;      /* -1 when the peak lies outside the layers */
    struct quench_memory worst;
    int64_t serve_weight_bytes, serve_cache_bytes, serve_context;
};

struct quench_card_plan {
    char device[24]; /* "cuda:1" */
    int64_t vram_peak_bytes, vram_budget;
};

enum quench_action { QUENCH_KEEP, QUENCH_QUANTIZE, QUENCH_DROP };

struct quench_module_plan {
    enum quench_action action;
    const char *scheme;      /* NULL unless quantized */
    const char *tied_scheme; /* the embedding's, for a head that is stored as that */
    int bits;                /* of a code; of a weight when kept */
    int rule;                /* the winner, whose scheme it gets; or -1 */
    int first_rule;          /* the first to match it, even if that is overruled; or -1 */
    int64_t bytes;
    int64_t hessian_bytes; /* of its input, shared with the others of its stage */
};

struct quench_rule_plan {
    int matches;   /* modules that the pattern matches */
    int wins;      /* those of them that no earlier rule took, and that get what it asks for */
    int overruled; /* those that do not: routers, fallbacks, what the format leaves out */
};

enum quench_severity { QUENCH_NOTE, QUENCH_WARNING, QUENCH_REFUSAL };

struct quench_note {
    enum quench_severity severity;
    const char *text; /* the cause and the way out */
};

struct quench_plan;

/*
 * Fast enough for every keystroke. Fails only when no plan can be drawn at all: one that cannot
 * run comes back with refusals among its notes. `output` may be NULL. The model must outlive the
 * plan; the recipe and resources are copied.
 */
enum quench_status
quench_plan_make_for(const struct quench_model *model, const struct quench_recipe *recipe,
                     struct quench_token_count count, const struct quench_resources *resources,
                     const char *output, struct quench_plan **result, struct quench_error *error);
/*
 * Tokenizes about as much as the recipe asks for, which can take a second, and predicts again.
 * It downloads nothing. The count serves later plans with the same text, adapter and model.
 */
enum quench_status quench_plan_count_tokens(struct quench_plan *plan,
                                            const struct quench_observer *observer,
                                            struct quench_token_count *count,
                                            struct quench_error *error);
/* A plan for a run: it counts the tokens itself, if samples x seq-len would not fit. */
enum quench_status quench_plan_make(const struct quench_model *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources, const char *output,
                                    struct quench_plan **result, struct quench_error *error);
/*
 * Checks and times the cards that the plan could use, and predicts again. A card's first check
 * takes seconds. Every job does this itself.
 */
void quench_plan_try_cards(struct quench_plan *plan);
void quench_plan_free(struct quench_plan *plan);
/* The first refusal as QUENCH_BAD_INPUT, else QUENCH_NO_FIT if memory is short. */
enum quench_status quench_plan_check(const struct quench_plan *plan, struct quench_error *error);
const struct quench_plan_summary *quench_plan_summary(const struct quench_plan *plan);
/* `index` is below the summary's card_count. */
struct quench_card_plan quench_plan_card(const struct quench_plan *plan, int index);
struct quench_module_plan quench_plan_module(const struct quench_plan *plan, int module);
struct quench_rule_plan quench_plan_rule(const struct quench_plan *plan, int rule);
/* On the card if the plan has one, else in RAM. */
const struct quench_memory *quench_plan_layer(const struct quench_plan *plan, int layer);
/* NULL past the last. */
const struct quench_note *quench_plan_note(const struct quench_plan *plan, int index);
/* If the first refusal is a server's: the values of `serve` that lift it. NULL past the last. */
const char *quench_plan_server(const struct quench_plan *plan, int index);
/* Sees each tensor of the output, which lives only for the call. */
typedef void quench_tensor_visitor(void *context, const struct quench_tensor *tensor);
void quench_plan_tensors(const struct quench_plan *plan, quench_tensor_visitor *visit,
                         void *context);
/* Whether the module could take the scheme, and if not, why. */
enum quench_status quench_plan_allows(const struct quench_plan *plan, int module,
                                      const char *scheme, struct quench_error *error);

/* The memory to serve the output, at the summary's serve_context. */
struct quench_serving {
    int64_t cards;
    bool cpu_moe;
    int64_t expert_bytes;                        /* of the routed experts, wherever they are */
    int64_t ram_bytes;                           /* of the weights that cpu_moe keeps there */
    int64_t card_weight_bytes, card_cache_bytes; /* on each card */
};

struct quench_serving quench_plan_serving(const struct quench_plan *plan);
/* Empty if no server has one. The path must be quoted for a shell. The caller frees. */
char *quench_plan_serve_command(const struct quench_plan *plan, const char *shell_path);

/* ---- The run database ---- */

/* A connection, for one thread. */
struct quench_store;

enum quench_run_status {
    QUENCH_RUN_QUEUED,
    QUENCH_RUN_RUNNING,
    QUENCH_RUN_INTERRUPTED, /* paused, or its process died */
    QUENCH_RUN_FAILED,
    QUENCH_RUN_CANCELLED,
    QUENCH_RUN_DONE,
};

const char *quench_run_status_name(enum quench_run_status status);

enum quench_text_kind {
    QUENCH_TEXT_PROSE,
    QUENCH_TEXT_CHAT,
    QUENCH_TEXT_CODE,
    QUENCH_TEXT_LANGUAGES,
    QUENCH_TEXT_KINDS
};
const char *quench_text_kind_name(enum quench_text_kind kind);

struct quench_kind_scores {
    int64_t tokens; /* 0 if none of that kind were scored */
    double kl_mean, perplexity, reference_perplexity;
};

/* A token at which an output's prediction lies far from the reference's. Texts are cut to fit. */
struct quench_divergence {
    float kl;
    int32_t sample, position; /* of the token; the position is 0 in an unused one */
    char context[64];         /* before it */
    char token[20], reference_top[20], top[20];
};

enum { QUENCH_KL_BLOCKS = 64, QUENCH_WORST_TOKENS = 8 };

struct quench_evaluation {
    int64_t tokens;       /* scored; 0 if there has been no evaluation */
    uint64_t fingerprint; /* of those tokens: figures compare only when it is equal */
    double perplexity, reference_perplexity;
    double kl_mean, kl_error, kl_median, kl_p99;
    double top1_agreement;
    char text[128];                                     /* "wiki.test.raw, 128 x 2048" */
    bool overlaps;                                      /* with the run's calibration text */
    struct quench_kind_scores kinds[QUENCH_TEXT_KINDS]; /* of the bundled text only */
    int64_t run;                                        /* that it is kept with, or 0 */

    /* NaN, or none, in an evaluation by quench 0.1.0: */
    double kl_p999, kl_max, perplexity_error;
    int block_count;
    float block_kl[QUENCH_KL_BLOCKS]; /* means of equal stretches of the tokens */
    struct quench_divergence worst[QUENCH_WORST_TOKENS]; /* the worst first */
};

struct quench_pairing {
    double difference, margin; /* of the mean KL divergence, and its 95% interval; NaN if unknown */
    bool beyond_noise;
};

/* The other's less the first's, on the same tokens. Either may be NULL. */
struct quench_pairing quench_evaluation_pair(const struct quench_evaluation *first,
                                             const struct quench_evaluation *other);

/* No string is NULL. */
struct quench_run {
    int64_t id;
    enum quench_run_status status;
    const char *name, *note;
    const char *model, *output;
    const char *recipe; /* YAML */
    const char *method, *format, *scheme;
    const char *scheme_label; /* as in its plan */
    const char *kernels;      /* the device and its variant */
    const char *message;      /* why it stopped or failed */
    const char *phase;        /* what it is doing */
    int64_t created;          /* Unix time */
    int64_t nonce;            /* random: another database may have a run of this id and time */
    uint64_t source_fingerprint, token_fingerprint, output_fingerprint; /* 0 while unknown */
    int64_t calibration_tokens;
    int layer_count, layers_done, layers_reused;
    double fraction; /* of the work, 0 to 1 */
    double seconds, seconds_left, predicted_seconds;
    int64_t predicted_ram_bytes, ram_peak_bytes;
    int64_t output_bytes;
    double bits_per_weight;
    struct quench_evaluation evaluation; /* the latest */
    int evaluation_count;
    const struct quench_evaluation *evaluations; /* one for each text, the latest first */
};

struct quench_tag {
    char text[48];
};

/* How a file's name says what it holds: "Q4_K_M", or for a mix "5.50bpw". */
struct quench_tag quench_run_tag(const struct quench_run *run);

/* NULL if the run was not evaluated on those tokens. */
const struct quench_evaluation *quench_run_evaluation(const struct quench_run *run,
                                                      uint64_t fingerprint);

struct quench_module_result {
    const char *name, *scheme;
    int layer, expert;
    double error;
    const char *error_kind; /* "output" or "weight" */
    double
        lp_error; /* sum |W - Q|^0.7 / sum |W|^0.7; 0 unless rounded by or for hqq, without data */
    int64_t tokens;
    const char *fallback; /* NULL if there was none */
};

struct quench_timing {
    const char *phase;
    double seconds;
};

/* Mean cosines of the residual stream: the lower, the more the layer does. NaN if undefined. */
struct quench_similarity {
    int layer;
    double whole; /* between its input and its output */
    double attention, feed_forward;
    double peak;           /* the size of the layer's largest activation */
    double cache_peaks[2]; /* of its largest key and value, if the KV cache is to be FP8 */
};

/* A run, and all that it has recorded so far. */
struct quench_run_detail {
    struct quench_run run;
    int module_count, warning_count, timing_count, similarity_count;
    const struct quench_module_result *modules; /* in running order */
    /* "output" if any module's is, else "weight"; NULL without errors. Means are of that kind. */
    const char *error_kind;
    double mean_error;
    const double *layer_errors; /* [run.layer_count] means, or NaN */
    const char *const *warnings;
    const struct quench_timing *timings;
    const struct quench_similarity *similarities; /* by layer; only a calibrated run has any */
};

struct quench_run_list {
    int count;
    const struct quench_run *runs; /* newest first */
};

/* A NULL path means $QUENCH_DB, then $XDG_DATA_HOME/quench/runs.db. */
enum quench_status quench_store_open(const char *path, struct quench_store **result,
                                     struct quench_error *error);
bool quench_store_exists(const char *path);
void quench_store_close(struct quench_store *store);
const char *quench_store_path(const struct quench_store *store);

enum quench_status quench_store_runs(struct quench_store *store, struct quench_run_list **result,
                                     struct quench_error *error);
void quench_run_list_free(struct quench_run_list *list);
enum quench_status quench_store_run(struct quench_store *store, int64_t run,
                                    struct quench_run_detail **result, struct quench_error *error);
void quench_run_detail_free(struct quench_run_detail *detail);
/* These write one JSON value, a piece at a time. */
enum quench_status quench_run_list_json(const struct quench_run_list *list, FILE *stream,
                                        struct quench_error *error);
enum quench_status quench_run_detail_json(const struct quench_run_detail *detail, FILE *stream,
                                          struct quench_error *error);
/* NULL leaves the name or the note as it is. */
enum quench_status quench_store_label(struct quench_store *store, int64_t run, const char *name,
                                      const char *note, struct quench_error *error);

/* Small named texts that a front end keeps, such as unsaved edits. NULL removes or means absent. */
enum quench_status quench_store_remember(struct quench_store *store, const char *key,
                                         const char *value, struct quench_error *error);
/* The caller frees *value. */
enum quench_status quench_store_recall(struct quench_store *store, const char *key, char **value,
                                       struct quench_error *error);

/* ---- Comparing runs ---- */

enum quench_likeness {
    QUENCH_OTHER_WEIGHTS, /* or files that have changed since the run began */
    QUENCH_SAME_WEIGHTS,  /* with the same adapter, if any */
    QUENCH_SAME_ROUNDING, /* too: a module of the same scheme would get about the run's error */
};

/* `method` is that of the recipe's plan. */
enum quench_likeness quench_run_likeness(const struct quench_run *run,
                                         const struct quench_model *model,
                                         const struct quench_recipe *recipe, const char *method);

struct quench_compared_module {
    const char *name;
    int layer;
    const double *errors;           /* one for each run; NaN where that run has none */
    const char *const *error_kinds; /* likewise, or NULL */
    /*
     * The largest ratio of a later run's error to the first run's, where a module that was left
     * unquantized has 0. NaN if no two are of one kind.
     */
    double change;
};

struct quench_difference {
    const char *key;
    const char *const *values; /* one for each run */
};

struct quench_comparison {
    int run_count, module_count, layer_count, difference_count, warning_count;
    const struct quench_run_detail *const *runs;
    const struct quench_compared_module *modules; /* in running order */
    const int *by_change;                         /* their indices, the most worsened first */
    const double *layer_errors;                   /* [run_count, layer_count] means, or NaN */
    /* An evaluation for each text. The first is on the text that most runs share, and so is each
     * run's `evaluation` here if it has one on that. */
    int text_count;
    const struct quench_evaluation *texts;
    bool one_source;      /* else perplexity and KL divergence rank no run above another */
    const bool *on_front; /* on that text, none of its model is smaller and better */
    const struct quench_difference *differences; /* between the recipes */
    const char *const *warnings;
};

enum quench_status quench_compare(struct quench_store *store, const int64_t *runs, int count,
                                  struct quench_comparison **result, struct quench_error *error);
void quench_comparison_free(struct quench_comparison *comparison);
enum quench_status quench_comparison_json(const struct quench_comparison *comparison, FILE *stream,
                                          struct quench_error *error);
/* As CSV, JSON or SVG, by the extension. Only an earlier export of that kind is replaced. */
enum quench_status quench_comparison_check_path(const char *path, struct quench_error *error);
enum quench_status quench_comparison_save(const struct quench_comparison *comparison,
                                          const char *path, struct quench_error *error);

/* ---- Runs and jobs ---- */

/*
 * Checks the plan, the output and the disk, and records a run, or takes up the same one in the
 * output's partial folder. Converts nothing: a job does that, later if it is `queued`, else at
 * once.
 */
enum quench_status quench_run_create(struct quench_store *store, const struct quench_plan *plan,
                                     bool queued, int64_t *run, struct quench_error *error);
/* Asks whichever process has the run to stop resumably. Returns at once. */
enum quench_status quench_run_pause(struct quench_store *store, int64_t run,
                                    struct quench_error *error);
/* Gives the run up and removes its partial output. A live run does so at its next tile. */
enum quench_status quench_run_cancel(struct quench_store *store, int64_t run,
                                     struct quench_error *error);
/* Forgets a run that is not live. A finished output stays; a partial one is removed. */
enum quench_status quench_run_delete(struct quench_store *store, int64_t run,
                                     struct quench_error *error);

struct quench_eval_output {
    const char *path; /* a finished output, or any checkpoint in a format that quench reads */
    int64_t run;      /* optional: fail unless the path still holds what this run wrote */
};

struct quench_eval_request {
    const struct quench_eval_output *outputs;
    int output_count;      /* at least one */
    const char *reference; /* a folder or a hub id; NULL for the runs', which must be unchanged */
    const char *text;      /* sources to score apart, one on each line; NULL for the bundled text */
    const char *text_column, *chat_format, *encoding; /* optional, as the recipe's keys */
    int64_t samples, seq_len, score_from;             /* 0 for the defaults */
    const char
        *adapter; /* optional: applied to the quantized model; the figures are then not kept */
    /* Merged into the reference. If NULL, the one that a run merged into it to write the output. */
    const char *reference_adapter;
    bool only_missing; /* figures that a run has on the same tokens are not measured again */
};

/* For each text, one for each output. */
struct quench_evaluations {
    int count;
    struct quench_evaluation *items;
};

/* One object, or an array if there are several. `worst` adds the worst tokens. */
enum quench_status quench_evaluations_json(const struct quench_eval_request *request,
                                           struct quench_evaluations results, bool worst,
                                           FILE *stream, struct quench_error *error);

enum quench_event_kind {
    QUENCH_EVENT_PROGRESS,
    QUENCH_EVENT_WARNING,
    QUENCH_EVENT_COMMIT, /* the database has more results */
    QUENCH_EVENT_FINISHED,
};

struct quench_event {
    enum quench_event_kind kind;
    char text[512]; /* the phase, or the warning */
    double fraction;
    double seconds_left; /* negative while unknown */
    int layers_done, layer_count;
    int64_t ram_bytes, ram_peak_bytes;
};

/* Work on the engine thread. */
struct quench_job;

/*
 * Runs a queued run, or resumes one. Each member of `resources` that is set replaces the run's
 * own, and `resources` may be NULL. The job opens its own connection to the database.
 */
enum quench_status quench_job_run(const struct quench_store *store, int64_t run,
                                  const struct quench_resources *resources,
                                  struct quench_job **result, struct quench_error *error);
/*
 * If a run in `store` made the output from the reference, the figures are kept with it. An output
 * that none wrote gets a finished run of the method "external". Without a run, `store` may be NULL.
 */
enum quench_status quench_job_eval(const struct quench_store *store,
                                   const struct quench_eval_request *request,
                                   const struct quench_resources *resources,
                                   struct quench_job **result, struct quench_error *error);
/*
 * If mpirun or srun started this process as one of several ranks, joins them. Rank 0 then plans and
 * runs for the whole team, and each other rank runs quench_job_follow, which ends when rank 0
 * leaves. *rank is set whatever the outcome, and all ranks fail alike.
 */
enum quench_status quench_ranks_join(int *rank, struct quench_error *error);
/* 1 for a process on its own. */
int quench_ranks_count(void);
enum quench_status quench_job_follow(struct quench_job **result, struct quench_error *error);
void quench_ranks_leave(void);
/* Readable while events wait. */
int quench_job_descriptor(const struct quench_job *job);
/* Never blocks. QUENCH_EVENT_FINISHED comes last. */
bool quench_job_next_event(struct quench_job *job, struct quench_event *event);
/* Stops at the next tile. Safe in a signal handler. */
void quench_job_stop(struct quench_job *job);
/* Waits for the end, frees the job and returns its outcome. The caller frees any `results`. */
enum quench_status quench_job_finish(struct quench_job *job, struct quench_evaluations *results,
                                     struct quench_error *error);

/* ---- Sensitivity, and fitting a recipe to a size ---- */

/* How much each module's errors move one model's KL divergence on one calibration set. */
struct quench_probe;

struct quench_probe_info {
    int64_t created; /* Unix time */
    double seconds;
    int64_t tokens;         /* on which errors were measured */
    int64_t tokens_offered; /* by --samples and --seq-len, as far as a probe has use for them */
};

/* Probes the model on the recipe's calibration set, unless a stored probe serves, and stores it. */
enum quench_status quench_job_probe(const struct quench_store *store, const char *model,
                                    const struct quench_recipe *recipe,
                                    const struct quench_resources *resources,
                                    struct quench_job **result, struct quench_error *error);
/*
 * The stored probe for these weights, this tokenizer and this text, or NULL. Files whose hashes are
 * not remembered are read if there is an observer for that `reading`; else it answers at once.
 */
enum quench_status quench_probe_find(struct quench_store *store, const struct quench_model *model,
                                     const struct quench_recipe *recipe,
                                     const struct quench_observer *reading,
                                     struct quench_probe **probe, struct quench_error *error);
void quench_probe_free(struct quench_probe *probe);
const struct quench_probe_info *quench_probe_info(const struct quench_probe *probe);
/* False for NULL, and if the recipe offers more tokens than the probe was offered. */
bool quench_probe_suffices(const struct quench_probe *probe, const struct quench_recipe *recipe);

/* The predicted KL divergence, fast enough for every keystroke. `parts` is optional: by module. */
double quench_plan_kl(const struct quench_plan *plan, const struct quench_probe *probe,
                      double *parts);
/* The module's part if the plan's method gave it 4 bits in symmetric groups of 32. */
double quench_plan_sensitivity(const struct quench_plan *plan, const struct quench_probe *probe,
                               int module);

/* Of the modules that would take a scheme. */
struct quench_trial {
    int64_t parameters, bytes, bytes_change;
    double kl; /* of the whole model; NaN without a probe */
};

/*
 * Clears the `modules` that cannot take the scheme, which is NULL to keep them. Fails if none can,
 * or if the recipe's server would refuse the result. `probe` and `trial` may be NULL.
 */
enum quench_status quench_plan_try(const struct quench_plan *plan, const struct quench_probe *probe,
                                   const char *scheme, bool *modules, struct quench_trial *trial,
                                   struct quench_error *error);

/* Set one of the first three, or the last, or both of the last two. */
struct quench_target {
    int64_t bytes;
    double bits_per_weight;
    int64_t card_bytes; /* of each card that is to serve the model at the recipe's context */
    int64_t ram_bytes;  /* for the routed experts; without a card, for everything */
};

/* Sizes are as a plan's output_bytes. */
struct quench_fit {
    struct quench_recipe *recipe; /* the caller frees; NULL on failure */
    int64_t target_bytes, least_bytes, most_bytes;
    int64_t output_bytes;
    double bits_per_weight, kl;
    bool lands;   /* within 1% under the target */
    bool is_full; /* it lands, or has the largest schemes, on the cards and in RAM alike */
};

/*
 * The recipe with the least predicted KL divergence within the target, keeping the given recipe's
 * options and the rules that no fit wrote. QUENCH_NO_FIT if the target is too small. With a NULL
 * probe the schemes are arbitrary, but it fails as it would with one.
 */
enum quench_status quench_fit(const struct quench_model *model, const struct quench_recipe *recipe,
                              const struct quench_probe *probe, struct quench_target target,
                              struct quench_fit *fit, struct quench_error *error);
/* Removes the rules and comments that a fit wrote and nobody has changed since. */
void quench_recipe_unfit(struct quench_recipe *recipe);

/* ---- Publishing ---- */

/* Writes the README.md of a repository, outside any output's manifest. */
struct quench_model_card_request {
    const int64_t *runs; /* those whose outputs lie outside the folder are listed for comparison */
    int run_count;
    bool whole_folder;  /* and every finished run there, of the same model */
    const char *folder; /* by default a lone output that is a folder, else that of the first */
    const char *base_model, *license; /* in place of the source's own; optional */
};

struct quench_model_card {
    const char *path;
    const char *upload; /* the command that uploads the repository */
    int output_count, warning_count;
    const char *const *warnings;
};

/* Refuses, before long work, bad options and a README.md that is someone's own. */
enum quench_status quench_model_card_check(const struct quench_model_card_request *request,
                                           struct quench_error *error);
/* What people have added to an earlier page stays. */
enum quench_status quench_model_card_write(struct quench_store *store,
                                           const struct quench_model_card_request *request,
                                           struct quench_model_card **result,
                                           struct quench_error *error);
void quench_model_card_free(struct quench_model_card *card);

struct quench_rung {
    const char *scheme; /* NULL to fit to the target */
    struct quench_target target;
    int64_t run;               /* the outcome: a run, which may be done already, */
    struct quench_error error; /* or why there can be none */
};

struct quench_ladder_request {
    struct quench_rung *rungs;
    int rung_count; /* at least one */
    const char *folder;
    const char *name; /* starts each output's; by default the model's */
    struct quench_resources resources;
    bool no_eval;
    const char *text; /* these three as in an evaluation's request */
    int64_t samples, seq_len;
    const char *base_model, *license;
};

/*
 * Makes each rung's recipe, checks the disk for all, and if `record` queues their runs. It fails
 * only if no rung can be made. Without `record`, the probe may be NULL and the weights absent.
 */
enum quench_status quench_ladder_make(struct quench_store *store, const struct quench_model *model,
                                      const struct quench_recipe *recipe,
                                      const struct quench_probe *probe,
                                      const struct quench_ladder_request *request, bool record,
                                      struct quench_error *error);

/* What is left of a ladder: runs, then the evaluation of the finished ones, then their card. */
struct quench_ladder {
    const int64_t *waiting;
    int waiting_count, failed_count;
    bool busy;                         /* some process is converting a rung */
    struct quench_eval_request eval;   /* it has no outputs if none is wanted */
    struct quench_resources resources; /* for that: the rungs', or those given that are set */
    struct quench_model_card_request card;
};

/* *result is NULL unless the run is a rung of the latest ladder in its folder. `resources` may be
 * NULL. */
enum quench_status quench_ladder_find(struct quench_store *store, int64_t run,
                                      const struct quench_resources *resources,
                                      struct quench_ladder **result, struct quench_error *error);
void quench_ladder_free(struct quench_ladder *ladder);

/* ---- Checking and comparing checkpoints ---- */

struct quench_verdict {
    int64_t file_count, bytes, tensor_count;    /* that were read */
    int64_t source_tensor_count, dropped_count; /* as the manifest has them */
    struct quench_note *notes;                  /* a refusal is a fault */
    int64_t note_count, fault_count;
};

/*
 * Rereads an output against the manifest that it carries. Faults are no failure: they are in the
 * verdict, which must be freed whatever the outcome. `source` and `observer` may be NULL.
 */
enum quench_status quench_verify(const char *path, const struct quench_model *source,
                                 const struct quench_observer *observer,
                                 struct quench_verdict *verdict, struct quench_error *error);
void quench_verdict_free(struct quench_verdict *verdict);

enum quench_change_kind {
    QUENCH_SAME,
    QUENCH_CHANGED,
    QUENCH_REMOVED,      /* only A has it */
    QUENCH_ADDED,        /* only B has it */
    QUENCH_INCOMPARABLE, /* of another shape, or packed in another type */
    QUENCH_CHANGE_KINDS
};

struct quench_change {
    const char *name;
    enum quench_change_kind kind;
    const char *types[2];   /* as stored; NULL where absent or decoded */
    int64_t count, changed; /* values; bytes, where packed codes are compared */
    double error, largest;  /* |B - A|^2 / |A|^2 and max |B - A|; NaN where unknown */
};

struct quench_diff_request {
    const char *paths[2];  /* A and B: checkpoints in any format that quench reads, or hub ids */
    const char *reference; /* optional: the model of which both hold the weights */
    const struct quench_observer *observer;                           /* optional */
    void (*visit)(void *context, const struct quench_change *change); /* it lives for the call */
    void *context;
};

/* *decoded tells whether they were read as one model's weights, or by the names in their files. */
enum quench_status quench_diff(const struct quench_diff_request *request, bool *decoded,
                               struct quench_error *error);

/* ---- This machine ---- */

struct quench_machine {
    const char *version;
    const char *kernels;         /* the variant in use; QUENCH_KERNELS forces one */
    const char *supported;       /* every variant that this CPU can run */
    const char *kernels_problem; /* why a faster one is not used, or NULL */
    const char *blas;
    int cores;
    int64_t available_bytes;
    double product_flops, solver_flops; /* measured, per core and second */
};

enum quench_status quench_machine_describe(struct quench_machine *machine,
                                           struct quench_error *error);

enum { QUENCH_MOST_OPERATIONS = 72 };

/* How one operation on a card compares with the CPU's. */
struct quench_operation_check {
    const char *operation;
    int cases;
    double tolerance_used; /* the largest share of any tolerance that is not 0 */
    char problem[256];     /* or empty */
};

struct quench_card {
    char name[128];      /* empty if the card does not answer */
    char capability[24]; /* "8.6" */
    int64_t free_bytes, total_bytes;
    char warning[192];                  /* or empty */
    double product_flops, solver_flops; /* measured, if it passed */
    int cases, check_count;             /* compared with the CPU */
    struct quench_operation_check checks[QUENCH_MOST_OPERATIONS];
};

/* Loads the CUDA driver. Fails, with the reason, unless there is a card. */
enum quench_status quench_card_count(int *count, struct quench_error *error);
/*
 * Describes a card, and checks every operation on it against the CPU: on small inputs, or if
 * `thorough` on large ones. Fails, with the reason, if a run could not use the card.
 */
enum quench_status quench_card_examine(int number, bool thorough, struct quench_card *card,
                                       struct quench_error *error);

/* Starting on a card is slow, so a process keeps a hold on those that it has seen, until this. */
void quench_cards_let_go(void);

/* One operation or kind of transfer, on the devices of one name. */
struct quench_profile_row {
    char device[160];
    const char *operation;
    int64_t calls;
    double seconds;      /* that the device took */
    double host_seconds; /* that its thread spent in the calls; on the CPU, the same */
    double open_seconds; /* for which the device was open */
};

/* From now on, every job of this process times the calls to its devices. */
void quench_profile_start(void);
/* What the jobs that have ended took, by device and longest first. False past the last row. */
bool quench_profile_row(int index, struct quench_profile_row *row);

enum { QUENCH_SPEED_COUNT = 11 };

/* One operation, on square matrices of that size. */
struct quench_speed {
    const char *name, *unit;
    int64_t size;
    double seconds, rate;
};

/* Takes some seconds. A negative `card` is the CPU, with all its cores. */
enum quench_status quench_benchmark(int card, struct quench_speed timings[QUENCH_SPEED_COUNT],
                                    struct quench_error *error);

#endif
