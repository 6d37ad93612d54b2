/* As of the fork's commit 8337e4c. */
#include "engine/formats/gguf/ik_types.h"

#include <string.h>
#include <strings.h>

#include "engine/base/folder.h"
#include "engine/base/numbers.h"

const char *ik_plain_type(const char *name)
{
    static const char *const types[][2] = {
        {"IQ2_K", "_R4"},  {"IQ3_K", "_R4"},  {"IQ4_K", "_R4"},   {"IQ5_K", "_R4"},
        {"IQ4_KS", "_R4"}, {"IQ5_KS", "_R4"}, {"Q2_K", "_R4"},    {"Q3_K", "_R4"},
        {"Q4_K", "_R4"},   {"Q5_K", "_R4"},   {"Q6_K", "_R4"},    {"IQ2_XXS", "_R4"},
        {"IQ2_XS", "_R4"}, {"IQ2_S", "_R4"},  {"IQ3_XXS", "_R4"}, {"IQ3_S", "_R4"},
        {"IQ4_NL", "_R4"}, {"IQ4_XS", "_R8"}, {"Q4_0", "_R8"},    {"Q5_0", "_R4"},
        {"Q6_0", "_R4"},   {"Q8_0", "_R8"},   {"MXFP4", "_R8"},   {"BF16", "_R16"}};
    for (int i = 0; i < COUNT_OF(types); i++) {
        size_t length = strlen(types[i][0]);
        if (strncasecmp(name, types[i][0], length) == 0 &&
            strcasecmp(name + length, types[i][1]) == 0)
            return types[i][0];
    }
    return NULL;
}

const char *ik_nearest_type(const char *name)
{
    static const char *const types[][2] = {
        {"IQ1_KT", "IQ1_M"},   {"IQ2_KT", "IQ2_KS"},  {"IQ3_KT", "IQ3_KS"},  {"IQ4_KT", "IQ4_KSS"},
        {"IQ1_S_R4", "IQ1_S"}, {"IQ1_M_R4", "IQ1_M"}, {"IQ2_M_R4", "IQ2_M"}, {"IQ3_KL", "IQ4_KSS"},
        {"IQ1_BN", "IQ1_M"},   {"IQ2_BN", "IQ2_KS"},  {"Q8_K", "Q8_0"}};
    for (int i = 0; i < COUNT_OF(types); i++)
        if (strncasecmp(name, types[i][0], strlen(types[i][0])) == 0)
            return types[i][1];
    return NULL;
}

/* ---- Mixes. A 0 leaves the main type. ---- */

static const struct choices {
    enum gguf_type head, tied_head;
    enum gguf_type values[3]; /* without experts: for 1 query head to a key head, 2, and 4 */
    enum gguf_type dense_output, experts_output;
    enum gguf_type early_down; /* if the rounding knows no activations */
} MIXES[GGUF_TYPE_LIMIT] = {
    [GGUF_IQ2_KS] = {GGUF_Q5_K, GGUF_IQ4_K, {GGUF_Q2_K, GGUF_IQ3_K, GGUF_IQ4_K}, 0, GGUF_Q5_K},
    [GGUF_IQ2_K] =
        {GGUF_Q5_K, GGUF_IQ4_K, {GGUF_IQ3_K, GGUF_IQ4_K, GGUF_IQ4_K}, GGUF_IQ3_K, GGUF_Q5_K},
    [GGUF_IQ2_KL] = {GGUF_Q5_K, GGUF_IQ4_K, {0, GGUF_IQ4_KS, GGUF_IQ4_KS}, 0, GGUF_IQ4_KS},
    [GGUF_IQ3_KS] = {GGUF_Q5_K, GGUF_IQ4_K, {0, GGUF_IQ4_KS, GGUF_IQ4_KS}, 0, GGUF_Q5_K},
    [GGUF_IQ3_K] = {GGUF_Q5_K, GGUF_IQ4_K, {0, GGUF_IQ4_K, GGUF_IQ4_K}, 0, GGUF_Q5_K},
    [GGUF_IQ4_KSS] = {GGUF_Q6_K, GGUF_IQ5_K, {0, GGUF_IQ5_K, GGUF_IQ5_K}, 0, GGUF_Q5_K, GGUF_Q5_K},
    [GGUF_IQ4_KS] = {GGUF_Q6_K, GGUF_IQ5_K, {0, GGUF_IQ5_K, GGUF_IQ5_K}, 0, GGUF_Q5_K, GGUF_Q5_K},
    [GGUF_IQ4_K] = {GGUF_Q6_K, GGUF_Q6_K, {0, GGUF_IQ5_K, GGUF_IQ5_K}, 0, GGUF_Q5_K},
    [GGUF_IQ5_KS] = {GGUF_Q6_K, GGUF_Q6_K, .experts_output = GGUF_Q5_K},
    [GGUF_IQ5_K] = {GGUF_Q6_K, GGUF_Q6_K},
    [GGUF_Q6_0] = {GGUF_Q6_K, GGUF_Q6_K},
};

/* IQ2_KS has the rules of the IQ1 and IQ2 mixes for these. */
static enum gguf_type lowest_choice(const struct ik_place *place)
{
    if (strcmp(place->stem, "attn_v") == 0)
        return GGUF_IQ4_K;
    if (name_matches(place->stem, "*attn_k* *attn_q*") && place->experts >= 8)
        return GGUF_Q4_K;
    if (strcmp(place->stem, "attn_qkv") == 0)
        return GGUF_IQ2_K;
    return strstr(place->stem, "ffn_down") && place->early ? GGUF_Q2_K : 0;
}

static enum gguf_type choice(enum gguf_type base, const struct ik_place *place)
{
    const struct choices *mix = &MIXES[base];
    const char *stem = place->stem;
    bool values = strcmp(stem, "attn_v") == 0, lowest = base == GGUF_IQ2_KS;
    bool experts = place->experts >= 4;
    if (strcmp(stem, "output") == 0 || (place->tied && strcmp(stem, "token_embd") == 0))
        return place->columns % SUPER_BLOCK ? GGUF_Q8_0 : place->tied ? mix->tied_head : mix->head;
    if (strcmp(stem, "attn_output") == 0)
        return experts ? mix->experts_output : mix->dense_output;
    if (values && !experts)
        return mix->values[(place->queries_per_key >= 2) + (place->queries_per_key >= 4)];
    if (lowest)
        return lowest_choice(place);
    if (experts && (values || strstr(stem, "attn_k")))
        return GGUF_Q8_0;
    return strstr(stem, "ffn_down") && place->early && !place->informed ? mix->early_down : 0;
}

enum gguf_type ik_mix_type(enum gguf_type base, const struct ik_place *place)
{
    enum gguf_type type = choice(base, place);
    return type ? type : base;
}
