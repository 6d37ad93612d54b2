#include "engine/model/names.h"

#include <string.h>

#include "engine/base/numbers.h"
#include "engine/base/string.h"
#include "engine/model/architecture.h"

/* A part of a name, between dots. */
struct word {
    const char *text;
    size_t length;
};

#define WORD(text)                                                                                 \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }

struct role_word {
    struct word word;
    enum quench_role role;
    enum fusion fusion;
};

/* Each table ends with an empty word, which stands for all others. */
static const struct role_word ATTENTION_ROLES[] = {
    {WORD("q_proj"), QUENCH_ROLE_Q, FUSION_QKV},
    {WORD("k_proj"), QUENCH_ROLE_K, FUSION_QKV},
    {WORD("v_proj"), QUENCH_ROLE_V, FUSION_QKV},
    {WORD("qkv_proj"), QUENCH_ROLE_QKV, FUSION_NONE},
    {WORD("query_key_value"), QUENCH_ROLE_QKV, FUSION_NONE},
    {WORD("Wqkv"), QUENCH_ROLE_QKV, FUSION_NONE},
    {WORD("wqkv"), QUENCH_ROLE_QKV, FUSION_NONE},
    {WORD("q_a_proj"), QUENCH_ROLE_Q_A, FUSION_LATENTS},
    {WORD("q_b_proj"), QUENCH_ROLE_Q_B, FUSION_NONE},
    {WORD("kv_a_proj_with_mqa"), QUENCH_ROLE_KV_A, FUSION_LATENTS},
    {WORD("kv_b_proj"), QUENCH_ROLE_KV_B, FUSION_NONE},
    {WORD("wq_a"), QUENCH_ROLE_Q_A, FUSION_LATENTS},
    {WORD("wkv"), QUENCH_ROLE_KV_A, FUSION_LATENTS},
    {WORD("o_proj"), QUENCH_ROLE_O, FUSION_NONE},
    {WORD("out_proj"), QUENCH_ROLE_O, FUSION_NONE},
    {WORD("dense"), QUENCH_ROLE_O, FUSION_NONE},
    {WORD("wo"), QUENCH_ROLE_O, FUSION_NONE},
    {WORD("in_proj_qkvz"), QUENCH_ROLE_QKV, FUSION_NONE},
    {WORD("in_proj_qkv"), QUENCH_ROLE_QKV, FUSION_QKVZ},
    {WORD("in_proj_z"), QUENCH_ROLE_ATTENTION_GATE, FUSION_QKVZ},
    {WORD("in_proj_b"), QUENCH_ROLE_BETA, FUSION_BA},
    {WORD("in_proj_a"), QUENCH_ROLE_ALPHA, FUSION_BA},
    {WORD("in_proj_ba"), QUENCH_ROLE_BETA, FUSION_NONE},
    {WORD("gate_proj"), QUENCH_ROLE_ATTENTION_GATE, FUSION_NONE},
    {WORD("index_q_proj"), QUENCH_ROLE_OTHER, FUSION_QKV},
    {WORD("index_k_proj"), QUENCH_ROLE_OTHER, FUSION_QKV},
    {WORD(""), QUENCH_ROLE_OTHER, FUSION_NONE},
};

static const struct role_word MLP_ROLES[] = {
    {WORD("gate_proj"), QUENCH_ROLE_GATE, FUSION_GATE_UP},
    {WORD("up_proj"), QUENCH_ROLE_UP, FUSION_GATE_UP},
    {WORD("down_proj"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("w1"), QUENCH_ROLE_GATE, FUSION_GATE_UP},
    {WORD("w3"), QUENCH_ROLE_UP, FUSION_GATE_UP},
    {WORD("w2"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("gate_up_proj"), QUENCH_ROLE_GATE_UP, FUSION_NONE},
    {WORD("input_linear"), QUENCH_ROLE_GATE_UP, FUSION_NONE},
    {WORD("output_linear"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("per_layer_input_gate"), QUENCH_ROLE_GATE, FUSION_NONE},
    {WORD("per_layer_projection"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("fc1"), QUENCH_ROLE_UP, FUSION_NONE},
    {WORD("fc2"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("dense_h_to_4h"), QUENCH_ROLE_UP, FUSION_NONE},
    {WORD("dense_4h_to_h"), QUENCH_ROLE_DOWN, FUSION_NONE},
    {WORD("shared_expert_gate"), QUENCH_ROLE_SHARED_GATE, FUSION_NONE},
    {WORD(""), QUENCH_ROLE_OTHER, FUSION_NONE},
};

static const struct role_word OUTER_ROLES[] = {
    {WORD("embed_tokens"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("embed_in"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("embeddings"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("tok_embeddings"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("word_embeddings"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("wte"), QUENCH_ROLE_EMBEDDING, FUSION_NONE},
    {WORD("embed_tokens_per_layer"), QUENCH_ROLE_LAYER_EMBEDDING, FUSION_NONE},
    {WORD("per_layer_model_projection"), QUENCH_ROLE_LAYER_PROJECTION, FUSION_NONE},
    {WORD("key_proj"), QUENCH_ROLE_OTHER, FUSION_KEY_VALUE}, /* of Qwen's n-gram layer */
    {WORD("value_proj"), QUENCH_ROLE_OTHER, FUSION_KEY_VALUE},
    {WORD("lm_head"), QUENCH_ROLE_HEAD, FUSION_NONE},
    {WORD("embed_out"), QUENCH_ROLE_HEAD, FUSION_NONE},
    {WORD("head"), QUENCH_ROLE_HEAD, FUSION_NONE},
    {WORD("output"), QUENCH_ROLE_HEAD, FUSION_NONE},
    {WORD("output_layer"), QUENCH_ROLE_HEAD, FUSION_NONE},
    {WORD(""), QUENCH_ROLE_OTHER, FUSION_NONE},
};

static const struct {
    struct word word;
    enum quench_block block;
} BLOCK_WORDS[] = {
    {WORD("mlp"), QUENCH_BLOCK_MLP},
    {WORD("experts"), QUENCH_BLOCK_EXPERTS},
    {WORD("self_attn"), QUENCH_BLOCK_ATTENTION},
    {WORD("linear_attn"), QUENCH_BLOCK_ATTENTION},
    {WORD("self_attention"), QUENCH_BLOCK_ATTENTION},
    {WORD("attention"), QUENCH_BLOCK_ATTENTION},
    {WORD("attn"), QUENCH_BLOCK_ATTENTION},
    {WORD("block_sparse_moe"), QUENCH_BLOCK_MLP},
    {WORD("feed_forward"), QUENCH_BLOCK_MLP},
    {WORD("ffn"), QUENCH_BLOCK_MLP},
    {WORD("moe"), QUENCH_BLOCK_MLP},
    {WORD("shared_expert"), QUENCH_BLOCK_SHARED_EXPERT},
    {WORD("shared_experts"), QUENCH_BLOCK_SHARED_EXPERT},
    {WORD("shared_expert_gate"), QUENCH_BLOCK_SHARED_EXPERT},
    {WORD("shared_mlp"), QUENCH_BLOCK_SHARED_EXPERT},
    {WORD("per_layer_input_gate"), QUENCH_BLOCK_LAYER_INPUT},
    {WORD("per_layer_projection"), QUENCH_BLOCK_LAYER_INPUT},
};

static const char *const TOWERS[] = {"vision",  "visual", "audio",     "image",   "video", "speech",
                                     "vqmodel", "vit.",   "projector", "aligner", NULL};

/*
 * Gates of linear attention, indexers, latent projections, mixers of streams, and tables. Servers
 * multiply by DeepSeek V4's wo_a group by group, which their kernels for codes cannot.
 */
static const char *const SENSITIVE[] = {
    ".in_proj_a.", ".in_proj_b.",  ".in_proj_ba.",     ".a_proj.", ".b_proj.",
    ".indexer.",   "latent_proj.", "hyper_connection", ".hc_",     ".altup.",
    "layernorm.",  "embedding",    ".per_layer_",      ".wo_a.",   NULL};

const char *quench_role_name(enum quench_role role)
{
    static const char *const names[QUENCH_ROLE_COUNT] = {"embedding",
                                                         "layer_embedding",
                                                         "layer_projection",
                                                         "q",
                                                         "k",
                                                         "v",
                                                         "qkv",
                                                         "q_a",
                                                         "q_b",
                                                         "kv_a",
                                                         "kv_b",
                                                         "attn_gate",
                                                         "beta",
                                                         "alpha",
                                                         "o",
                                                         "gate",
                                                         "up",
                                                         "gate_up",
                                                         "down",
                                                         "router",
                                                         "shared_gate",
                                                         "head",
                                                         "other"};
    return names[role];
}

const char *quench_block_name(enum quench_block block)
{
    static const char *const names[] = {"none",    "attention",     "mlp",
                                        "experts", "shared_expert", "layer_input"};
    return names[block];
}

char *name_add_number(char *end, int number)
{
    if (number >= 10)
        end = name_add_number(end, number / 10) - 1;
    *end++ = (char)('0' + number % 10);
    return stpcpy(end, ".");
}

static struct word word_at(const char *text)
{
    return (struct word){text, (size_t)(strchrnul(text, '.') - text)};
}

/* At the end of the name, an empty word. */
static struct word word_after(struct word word)
{
    return word_at(word.text + word.length + (word.text[word.length] == '.'));
}

static bool same_word(struct word a, struct word b)
{
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

/* -1 unless the word is a number below `limit`. */
static int word_number(struct word word, int limit)
{
    int number = 0;
    for (size_t i = 0; i < word.length; i++) {
        if (word.text[i] < '0' || word.text[i] > '9' || number >= limit)
            return -1;
        number = number * 10 + word.text[i] - '0';
    }
    return word.length && number < limit ? number : -1;
}

/* The first word that could number a layer, or an empty one. */
static struct word layer_word(const char *name)
{
    struct word word = word_at(name);
    while (*word.text && word_number(word, MOST_LAYERS) < 0)
        word = word_after(word);
    return word;
}

int name_stack_length(const char *name)
{
    return (int)(layer_word(name).text - name);
}

static bool has_any(const char *name, const char *const *parts)
{
    while (*parts && !strstr(name, *parts))
        parts++;
    return *parts != NULL;
}

static bool is_prediction(const char *name)
{
    return string_starts_with(name, "mtp") || strstr(name, ".mtp");
}

/* Names are sorted, so the tensors of a stack lie together. The decoder's is the largest. */
void stack_find(const struct checkpoint *checkpoint, struct stack *stack)
{
    *stack = (struct stack){0};
    for (int first = 0, end, most = 0; first < checkpoint->tensor_count; first = end) {
        const char *name = checkpoint->tensors[first].name;
        size_t length = (size_t)name_stack_length(name);
        int layers = 0;
        for (end = first; end < checkpoint->tensor_count; end++) {
            const char *other = checkpoint->tensors[end].name;
            int layer = strncmp(name, other, length) == 0
                            ? word_number(word_at(other + length), MOST_LAYERS)
                            : -1;
            if (layer < 0)
                break;
            layers = (int)max64(layers, layer + 1);
        }
        if (end - first > most && length && !has_any(name, TOWERS) && !is_prediction(name)) {
            most = end - first;
            *stack = (struct stack){.layer_count = layers};
            memcpy(stack->prefix, name, length);
            const char *dot = memrchr(name, '.', length - 1);
            memcpy(stack->root, name, dot ? (size_t)(dot + 1 - name) : 0);
        }
        end = (int)max64(end, first + 1);
    }
}

static const struct role_word *find_role(const struct role_word *roles, struct word word)
{
    while (roles->word.length && !same_word(roles->word, word))
        roles++;
    return roles;
}

/* Reads block, expert and role from `word` on. */
static void place_within(struct tensor_place *place, const char *name, struct word word)
{
    const struct word weight = WORD("weight"), gate = WORD("gate");
    const char *within = word.text;
    struct word leaf = word;
    bool router = false; /* or a part of one: router.proj, gate.wg */
    for (; *word.text && !same_word(word, weight); word = word_after(word)) {
        if (place->block == QUENCH_BLOCK_EXPERTS && place->expert < 0)
            place->expert = word_number(word, MOST_EXPERTS);
        for (int i = 0; place->layer >= 0 && place->expert < 0 && i < COUNT_OF(BLOCK_WORDS); i++) {
            if (same_word(word, BLOCK_WORDS[i].word)) {
                place->block = BLOCK_WORDS[i].block;
                break;
            }
        }
        router |= memmem(word.text, word.length, "router", strlen("router")) ||
                  (same_word(word, gate) && place->block != QUENCH_BLOCK_ATTENTION);
        leaf = word;
    }
    router &= place->layer >= 0;
    /* Nemotron calls every kind of block a mixer. */
    if (place->block == QUENCH_BLOCK_NONE && (router || string_starts_with(within, "mixer.")))
        place->block = router || find_role(MLP_ROLES, leaf)->word.length ? QUENCH_BLOCK_MLP
                                                                         : QUENCH_BLOCK_ATTENTION;
    const struct role_word *role =
        find_role(place->block == QUENCH_BLOCK_NONE        ? OUTER_ROLES
                  : place->block == QUENCH_BLOCK_ATTENTION ? ATTENTION_ROLES
                                                           : MLP_ROLES,
                  leaf);
    place->role = router ? QUENCH_ROLE_ROUTER : role->role;
    place->fusion = router ? FUSION_NONE : role->fusion;
    place->sensitive = place->layer >= 0 && place->expert < 0 && has_any(within - 1, SENSITIVE);
    place->leaf = (int)(leaf.text - name);
}

struct tensor_place name_place(const char *name, const struct stack *stack, int layer_count)
{
    struct tensor_place place = {
        .layer = -1, .expert = -1, .role = QUENCH_ROLE_OTHER, .extra = true};
    size_t length = strlen(stack->prefix);
    if (length && strncmp(name, stack->prefix, length) == 0)
        place.layer = word_number(word_at(name + length), MOST_LAYERS);
    if (place.layer >= 0) {
        place.extra = place.layer >= layer_count;
        place_within(&place, name, word_after(word_at(name + length)));
    } else if (is_prediction(name)) {
        struct word number = layer_word(name);
        place.layer = layer_count + (int)max64(word_number(number, MOST_LAYERS), 0);
        place_within(&place, name, number.length ? word_after(number) : word_at(name));
    } else if (!has_any(name, TOWERS) && !layer_word(name).length) {
        place.extra = false;
        place_within(&place, name, word_at(name));
    }
    return place;
}
