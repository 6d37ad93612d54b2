/* tokenizer.model: SentencePiece's ModelProto, in the wire format of protocol buffers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "engine/base/floats.h"
#include "engine/base/numbers.h"
#include "engine/base/wrong_file.h"
#include "engine/text/tokenizer/other_files.h"

enum { LARGEST_FILE = 128 << 20 };
enum { WIRE_VARINT = 0, WIRE_64 = 1, WIRE_BYTES = 2, WIRE_32 = 5 };
/* Field numbers and values, from sentencepiece_model.proto. */
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_TYPE = 3, TRAINER_SPACE_AS_SUFFIX = 24, TRAINER_BOS = 41, TRAINER_EOS = 42 };
enum { NORMALIZER_MAP = 2, NORMALIZER_PREFIX = 3, NORMALIZER_SQUEEZES = 4, NORMALIZER_MARKS = 5 };
enum { TYPE_NORMAL = 1, TYPE_UNKNOWN = 2, TYPE_CONTROL = 3, TYPE_USER_DEFINED = 4 };
enum { TRAINED_BPE = 2 };

/* A message, or a field's bytes. */
struct span {
    const uint8_t *at, *end;
};

struct field {
    uint64_t number, value; /* a field of bytes has their count */
    struct span bytes;
};

static bool take_varint(struct span *span, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64 && span->at < span->end; shift += 7) {
        *value |= (uint64_t)(*span->at & 0x7f) << shift;
        if (*span->at++ < 0x80)
            return true;
    }
    return false;
}

/* False at the end, or where the message is damaged: it is then not at its end. */
static bool next_field(struct span *message, struct field *field)
{
    struct span rest = *message;
    uint64_t key;
    if (!take_varint(&rest, &key))
        return false;
    *field = (struct field){.number = key >> 3};
    uint64_t wire = key & 7, size = wire == WIRE_32 ? 4 : wire == WIRE_64 ? 8 : 0;
    if (!size &&
        ((wire != WIRE_VARINT && wire != WIRE_BYTES) || !take_varint(&rest, &field->value)))
        return false;
    size = wire == WIRE_BYTES ? field->value : size;
    if (size > (uint64_t)(rest.end - rest.at))
        return false;
    if (wire == WIRE_32)
        memcpy(&field->value, rest.at, 4);
    field->bytes = (struct span){rest.at, rest.at + size};
    message->at = field->bytes.end;
    return true;
}

static struct field field_of(struct span message, uint64_t number, uint64_t absent)
{
    struct field field, found = {.value = absent};
    while (next_field(&message, &field))
        found = field.number == number ? field : found;
    return found;
}

static bool is_utf8(struct span text)
{
    int32_t character;
    for (utf8proc_ssize_t size = 0; text.at < text.end; text.at += size)
        if ((size = utf8proc_iterate(text.at, text.end - text.at, &character)) < 1)
            return false;
    return true;
}

static enum quench_status add_piece(struct bpe_draft *draft, struct span piece, int32_t id,
                                    struct quench_error *error)
{
    struct span text = field_of(piece, PIECE_TEXT, 0).bytes;
    uint64_t type = field_of(piece, PIECE_TYPE, TYPE_NORMAL).value;
    struct piece_traits traits = {float_from_bits((uint32_t)field_of(piece, PIECE_SCORE, 0).value),
                                  type == TYPE_NORMAL         ? PIECE_NORMAL
                                  : type == TYPE_USER_DEFINED ? PIECE_ADDED
                                  : type <= TYPE_CONTROL      ? PIECE_SPECIAL
                                                              : PIECE_INERT};
    if (text.at == text.end || !is_utf8(text) || isnan(traits.score))
        return FAIL_INPUT(error, "piece %d is damaged: download the file again", (int)id);
    draft->unknown = type == TYPE_UNKNOWN ? id : draft->unknown;
    return bpe_draft_add(draft, (const char *)text.at, text.end - text.at, id, traits, error);
}

static const char *objection(struct span trainer, struct span normalizer)
{
    if (field_of(trainer, TRAINER_TYPE, 1).value != TRAINED_BPE)
        return "a Unigram model, or any but BPE,";
    if (field_of(normalizer, NORMALIZER_MAP, 0).value)
        return "a table of normalization rules";
    if (field_of(normalizer, NORMALIZER_SQUEEZES, 1).value)
        return "remove_extra_whitespaces";
    return field_of(trainer, TRAINER_SPACE_AS_SUFFIX, 0).value ||
                   !field_of(normalizer, NORMALIZER_MARKS, 1).value
               ? "a space that is not marked before its word"
               : NULL;
}

static enum quench_status read_model(struct bpe_draft *draft, struct span model,
                                     const json_t *settings, struct quench_error *error)
{
    struct span rest = model, trainer = field_of(model, MODEL_TRAINER, 0).bytes,
                normalizer = field_of(model, MODEL_NORMALIZER, 0).bytes;
    struct field field;
    while (next_field(&rest, &field))
        continue;
    if (rest.at != rest.end || !trainer.at || !normalizer.at)
        return FAIL_INPUT(error, "it is no SentencePiece model, or is damaged: download it again, "
                                 "or add the model's tokenizer.json");
    if (objection(trainer, normalizer))
        return FAIL_INPUT(error, "%s is not supported; " TOKENIZER_WAY_OUT,
                          objection(trainer, normalizer));
    draft->unknown = NO_TOKEN;
    for (int32_t id = 0; next_field(&model, &field);)
        if (field.number == MODEL_PIECE)
            TRY(add_piece(draft, field.bytes, id++, error));
    draft->start = (int32_t)field_of(trainer, TRAINER_BOS, 1).value;
    draft->end = (int32_t)field_of(trainer, TRAINER_EOS, 2).value;
    /* transformers' `legacy` puts the space after every added token too. */
    bool prefix = field_of(normalizer, NORMALIZER_PREFIX, 1).value &&
                  !json_is_false(json_object_get(settings, "add_prefix_space"));
    bpe_draft_mark_spaces(draft, !prefix                                             ? "never"
                                 : json_is_true(json_object_get(settings, "legacy")) ? "always"
                                                                                     : "first");
    return QUENCH_OK;
}

enum quench_status sentencepiece_read(struct bpe_draft *draft, const char *path,
                                      const json_t *settings, struct quench_error *error)
{
    char *bytes, start[WRONG_FILE_BYTES + 1] = "";
    int64_t count;
    TRY(file_load(path, LARGEST_FILE, &bytes, &count, error));
    memcpy(start, bytes, (size_t)min64(count, WRONG_FILE_BYTES));
    enum quench_status status = wrong_file_refuse(path, start, error);
    struct span model = {(uint8_t *)bytes, (uint8_t *)bytes + count};
    if (status == QUENCH_OK && (status = read_model(draft, model, settings, error)) != QUENCH_OK)
        error_prefix(error, "%s", path);
    free(bytes);
    return status;
}
