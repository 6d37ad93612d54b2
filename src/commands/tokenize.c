#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "src/command.h"
#include "src/progress.h"

struct listing {
    FILE *stream;
    bool json;
    int64_t rows;
};

static void list_row(void *context, const int32_t *ids, int64_t count)
{
    struct listing *listing = context;
    const char *separator = listing->json ? ", " : " ";
    if (listing->json)
        fputs(listing->rows++ ? ",\n[" : "[", listing->stream);
    for (int64_t i = 0; i < count; i++)
        fprintf(listing->stream, "%s%" PRId32, i ? separator : "", ids[i]);
    fputc(listing->json ? ']' : '\n', listing->stream);
}

static enum quench_status list_rows(struct call *call, struct listing *listing)
{
    struct quench_text text = {.column = call_value(call, "text-column"),
                               .chat_format = call_value(call, "chat-format"),
                               .encoding = call_value(call, "encoding")};
    enum quench_status status = QUENCH_OK;
    for (int i = 1; i < call->operand_count && status == QUENCH_OK; i++) {
        text.sources = call->operands[i];
        /* Progress would land among the rows. */
        status = quench_tokenize_text(call->model, &text, call->json ? &progress_observer : NULL,
                                      list_row, listing, &call->error);
    }
    progress_clear();
    return status;
}

/* The rows are held back, since a bad one must leave nothing but the error. */
static enum quench_status tokenize_as_json(struct call *call)
{
    char *rows = NULL;
    size_t length;
    struct listing listing = {.stream = open_memstream(&rows, &length), .json = true};
    if (!listing.stream)
        return FAIL_MEMORY(call);
    enum quench_status status = list_rows(call, &listing);
    bool whole = !ferror(listing.stream);
    whole &= fclose(listing.stream) == 0 && rows;
    if (status == QUENCH_OK && !whole)
        status = FAIL_MEMORY(call);
    if (status == QUENCH_OK)
        printf("[%s]\n", rows);
    call->reported = status == QUENCH_OK;
    free(rows);
    return status;
}

static enum quench_status tokenize(struct call *call)
{
    TRY(call_open_model(call, call->operands[0], QUENCH_FETCH_TOKENIZER));
    if (call->json)
        return tokenize_as_json(call);
    return list_rows(call, &(struct listing){.stream = stdout});
}

const struct command tokenize_command = {
    .name = "tokenize",
    .operands = "MODEL FILE...",
    .summary = "print a text's token ids",
    .details = "Prints the token ids of a text file, or of each row of anything else that --calib "
               "takes: a line for each row, or with --json an array of arrays. No start token is "
               "added, but for the one that a chat template writes.",
    .least_operands = 2,
    .most_operands = INT_MAX,
    .groups = TAKES_DATABASE | TAKES_JSON | TAKES_QUIET,
    .options =
        (const struct cli_option[]){
            {"text-column", "NAME", "the column of the rows to read", NULL},
            {"chat-format", "NAME", "how chat rows are written out (default: auto)", NULL},
            {"encoding", "NAME", "of text without a byte order mark (default: UTF-8)", NULL},
            {0},
        },
    .run = tokenize,
};
