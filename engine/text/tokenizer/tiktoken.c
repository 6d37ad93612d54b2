/* Vocabularies of bytes in base64, whose order is that of merging: tiktoken.model and tekken.json.
 */
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/json.h"
#include "engine/base/numbers.h"
#include "engine/text/tokenizer/bpe.h"
#include "engine/text/tokenizer/other_files.h"
#include "engine/text/tokenizer/steps.h"

/* Spelled as a byte-level vocabulary has it, in up to two bytes for each. */
static enum quench_status add_base64(struct bpe_draft *draft, struct scanner *scanner,
                                     const char *digits, int64_t count, int64_t rank, int64_t id)
{
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint8_t token[DRAFT_LONGEST_TOKEN + 8];
    int64_t length = 0, i = 0;
    while (count && digits[count - 1] == '=')
        count--;
    for (uint32_t held = 0, bits = 0; i < count && length <= DRAFT_LONGEST_TOKEN; i++) {
        const char *digit = digits[i] ? strchr(alphabet, digits[i]) : NULL;
        if (!digit)
            break;
        held = held << 6 | (uint32_t)(digit - alphabet);
        if ((bits += 6) >= 8)
            length += utf8proc_encode_char(bpe_character_of((uint8_t)(held >> (bits -= 8))),
                                           token + length);
    }
    if (i < count || !length)
        return scanner_fail(scanner, "token %lld is not in base64, or is too long; %s",
                            (long long)rank, scanner->advice);
    draft->ignore_merges = true;
    return bpe_draft_add(draft, (char *)token, length, (int32_t)id,
                         (struct piece_traits){.score = (float)-rank}, scanner->error);
}

/* Each line is a token, a space and its rank. */
enum quench_status tiktoken_read(struct scanner *scanner, void *draft)
{
    struct builder line = {0};
    enum quench_status status = QUENCH_OK;
    int64_t rank = 0;
    for (; status == QUENCH_OK && scanner_look(scanner) != SCANNER_END; rank++) {
        line.length = 0;
        status = scanner_line(scanner, &line, 2LL * DRAFT_LONGEST_TOKEN);
        builder_append(&line, "", 1);
        if (status != QUENCH_OK || line.failed)
            break;
        char *space = line.text + strcspn(line.text, " \t"), *end;
        status = strtoll(space, &end, 10) == rank && end != space && !end[strspn(end, " \t\r\n")]
                     ? add_base64(draft, scanner, line.text, space - line.text, rank, rank)
                     : scanner_fail(scanner, "a token of rank %lld is missing; %s", (long long)rank,
                                    scanner->advice);
    }
    free(line.text);
    TRY(line.failed ? FAIL_MEMORY(scanner->error) : status);
    TRY(scanner->input->status);
    return rank ? QUENCH_OK : scanner_fail(scanner, "there are no tokens; %s", scanner->advice);
}

/* ---- tekken.json: the special tokens take the first ids, and the last ranks are left out. ---- */

struct tekken {
    struct bpe_draft *draft;
    json_t *config;
    struct text_position vocab, specials; /* on line 0 if absent */
    int64_t special_count, size;
};

static enum quench_status outline(struct scanner *scanner, void *context)
{
    struct tekken *tekken = context;
    if (scanner_key_is(scanner, "config") && !tekken->config)
        return scanner_tree(scanner, &tekken->config);
    if (scanner_key_is(scanner, "vocab"))
        tekken->vocab = scanner->at;
    if (scanner_key_is(scanner, "special_tokens") && scanner_look(scanner) == '[')
        tekken->specials = scanner->at;
    return scanner_skip(scanner);
}

static enum quench_status add_special(struct bpe_draft *draft, const char *text, int64_t length,
                                      struct quench_error *error)
{
    return bpe_draft_add(draft, text, length, (int32_t)draft->vocabulary.token_count,
                         (struct piece_traits){.kind = PIECE_SPECIAL}, error);
}

static enum quench_status read_entry(struct scanner *scanner, void *context)
{
    const struct tekken *tekken = context;
    int64_t id = tekken->draft->vocabulary.token_count;
    bool special = id < tekken->special_count;
    if (id >= tekken->size)
        return scanner_skip(scanner);
    json_t *entry;
    TRY(scanner_tree(scanner, &entry));
    const char *text = steps_string(entry, special ? "token_str" : "token_bytes", "");
    int64_t rank = special ? id : id - tekken->special_count, length = (int64_t)strlen(text);
    enum quench_status status = json_whole(entry, "rank", -1) != rank || !length
                                    ? scanner_fail(scanner, "a token of rank %lld is missing; %s",
                                                   (long long)rank, scanner->advice)
                                : special
                                    ? add_special(tekken->draft, text, length, scanner->error)
                                    : add_base64(tekken->draft, scanner, text, length, rank, id);
    json_decref(entry);
    return status;
}

static enum quench_status read_tekken(struct tekken *tekken, struct scanner *scanner)
{
    /* Those of files that list none, as in mistral-common. */
    static const char older[] =
        "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
        "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
        "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] ";
    struct bpe_draft *draft = tekken->draft;
    TRY(scanner_each(scanner, '{', outline, tekken));
    const char *pattern = steps_string(tekken->config, "pattern", NULL);
    tekken->special_count = json_whole(tekken->config, "default_num_special_tokens", -1);
    tekken->size = json_whole(tekken->config, "default_vocab_size", -1);
    if (!pattern || !tekken->vocab.line || tekken->special_count < 0 ||
        tekken->special_count > min64(tekken->size, UINT16_MAX))
        return scanner_fail(scanner, "its vocab, or its config's pattern or sizes, are missing; %s",
                            scanner->advice);
    bpe_draft_split_bytes(draft, (const char *[]){pattern, NULL}, false, false, false);
    scanner->at = tekken->specials;
    if (tekken->specials.line)
        TRY(scanner_each(scanner, '[', read_entry, tekken));
    for (const char *name = tekken->specials.line ? "" : older;
         draft->vocabulary.token_count < tekken->special_count; name += *name != '\0') {
        char filler[32];
        int64_t length = (int64_t)strcspn(name, " ");
        snprintf(filler, sizeof filler, "<SPECIAL_%lld>", (long long)draft->vocabulary.token_count);
        TRY(add_special(draft, length ? name : filler, length ? length : (int64_t)strlen(filler),
                        scanner->error));
        name += length;
    }
    draft->start = bpe_draft_find(draft, "<s>");
    draft->end = bpe_draft_find(draft, "</s>");
    scanner->at = tekken->vocab;
    return scanner_each(scanner, '[', read_entry, tekken);
}

enum quench_status tekken_read(struct scanner *scanner, void *draft)
{
    struct tekken tekken = {.draft = draft};
    enum quench_status status = read_tekken(&tekken, scanner);
    json_decref(tekken.config);
    return status;
}
