/* Targets that read text: rows of every format, tokenizers, templates, and data sets' cards. */
#include <string.h>

#include "engine/base/file.h"
#include "engine/formats/gguf/tokens.h"
#include "engine/text/chat/chat.h"
#include "engine/text/hub/splits.h"
#include "engine/text/rows/rows.h"
#include "engine/text/tokenizer.h"
#include "tests/fuzz/fuzz.h"

/* A few bytes of runs can rightly stand for billions of values. */
enum { MOST_VALUES = 20000 };

struct reading {
    struct rows rows;
    int values;
    bool enough;
};

static enum quench_status count_value(struct reading *reading)
{
    return ++reading->values < MOST_VALUES ? QUENCH_OK : rows_fail(&reading->rows, "enough");
}

static enum quench_status take_text(void *context, const char *text, int64_t length, bool last)
{
    (void)last;
    json_t *valid = json_stringn(length ? text : "", (size_t)length);
    REQUIRE(valid);
    json_decref(valid);
    return count_value(context);
}

static enum quench_status take_id(void *context, int64_t id)
{
    (void)id;
    return count_value(context);
}

static void split_row(void *context)
{
    (void)context;
}

static enum quench_status take_chat(void *context, json_t *row)
{
    struct rows *rows = &((struct reading *)context)->rows;
    json_t *variables = json_object();
    enum quench_status status = QUENCH_OK;
    for (enum conversation_form form = 0; row && form < FORM_COUNT && status == QUENCH_OK; form++)
        status = conversation_from_row(
            row, form, (struct template_traits){true, true, form % 2, form % (REASONING_TAGS + 1)},
            variables, rows->input->error);
    json_decref(variables);
    return status;
}

static enum quench_status read_rows(const struct fuzz_input *input, const char *name,
                                    struct quench_error *error)
{
    struct input source;
    struct reading reading = {0};
    struct row_sink sink = {take_text, take_id, split_row,      take_chat,
                            &reading,  1 << 14, &reading.enough};
    REQUIRE(input_open_memory(&source, name, input->bytes, input->count, error) == QUENCH_OK);
    enum quench_status status = rows_open(&reading.rows, &source, NULL);
    for (bool more = true; more && status == QUENCH_OK;) {
        status = rows_next(&reading.rows, &sink, &more);
        status = status == QUENCH_OK ? count_value(&reading) : status;
    }
    rows_close(&reading.rows);
    input_close(&source);
    return status;
}

FUZZ_TARGET(rows)
{
    return read_rows(input, "rows", error);
}

FUZZ_TARGET(csv)
{
    return read_rows(input, "rows.csv", error);
}

static void look_at_id(void *context, int32_t id)
{
    (void)context;
    REQUIRE(id >= 0);
}

/* input->path is the folder. */
FUZZ_TARGET(tokenizer)
{
    static const char text[] = " ab <s>abab  12\n\xc3\xa9\x65\xcc\x81 \xf0\x9f\x98\x80'll<s> ";
    struct tokenizer *tokenizer;
    TRY(tokenizer_open(&(struct quench_model){.folder = (char *)input->path}, &tokenizer, error));
    tokenizer->chain.output = look_at_id;
    enum quench_status status = chain_feed(&tokenizer->chain, text, sizeof text - 1, true);
    tokenizer_close(tokenizer);
    return status;
}

/* The tokenizer and its settings in input->model's folder, as they are written into a GGUF file. */
FUZZ_TARGET(gguf_tokens)
{
    struct gguf_writer writer;
    gguf_writer_start(&writer, NULL, error);
    return gguf_put_tokenizer(&writer, input->model);
}

/* input->path is the folder. */
FUZZ_TARGET(chat)
{
    struct chat chat = {0};
    json_t *row = json_pack("{s[{ssss}]}", "messages", "role", "user", "content", "a");
    enum quench_status status =
        chat_open(&chat, &(struct quench_model){.folder = (char *)input->path}, NULL, error);
    if (status == QUENCH_OK)
        status = chat_render(&chat, row, error);
    chat_close(&chat);
    json_decref(row);
    return status;
}

FUZZ_TARGET(template)
{
    json_t *valid = json_string(input->bytes);
    if (!valid)
        return FAIL_INPUT(error, "the scanner refuses what is not UTF-8");
    json_decref(valid);
    struct jinja *template;
    TRY(jinja_parse(input->bytes, &template, error));
    json_t *variables = json_pack(
        "{ss sn s[{ssss}{ssss}]}", "bos_token", "<s>", "tools", "messages", "role", "user",
        "content", " Gr\xc3\xb6\xc3\x9f\x65? ", "role", "assistant", "content", "a</think>\nb");
    struct builder output = {0};
    enum quench_status status =
        jinja_render(template, variables, &output, &(enum jinja_fault){0}, error);
    REQUIRE(output.length <= JINJA_LONGEST_OUTPUT);
    free(output.text);
    json_decref(variables);
    jinja_free(template);
    return status;
}

FUZZ_TARGET(splits)
{
    struct input source;
    struct scanner scanner;
    struct split_files files = {0};
    REQUIRE(input_open_memory(&source, "card", input->bytes, input->count, error) == QUENCH_OK);
    enum quench_status status = scanner_open_input(&scanner, &source, "");
    if (status == QUENCH_OK)
        status = split_files_find(&files, &scanner, "owner/data", NULL, NULL);
    REQUIRE(status != QUENCH_OK || files.count > 0);
    for (int i = 0; i < files.count; i++)
        REQUIRE(files.names[i][0] != '/' && !strstr(files.names[i], "/../"));
    split_files_free(&files);
    scanner_close(&scanner);
    input_close(&source);
    return status;
}
