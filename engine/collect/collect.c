/* Has a server answer prompts, several at once, and appends each chat to a file of JSON lines. */
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/base/lock.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/collect/dialogue.h"
#include "engine/collect/prompts.h"

/* Every row starts so, which tells one that was cut short from another program's line. */
#define ROW_START "{\"prompt_hash\": \""

enum { MOST_REFUSALS_IN_A_ROW = 10, FEWEST_TOKENS_IN_CHAT = 16 };

struct collecting {
    const struct quench_collect_request *request;
    const struct quench_observer *observer;
    struct quench_collection *result;
    json_t *settings, *prompts; /* the latter with null for those that the file has */
    atomic_bool ending;
    atomic_int running;

    pthread_mutex_t lock; /* over the rest, and *result */
    void *next;           /* of the prompts */
    int64_t nulls;        /* from there on */
    struct file file;
    int64_t size;
    int refusals;
    enum quench_status status;
    struct quench_error *error;
};

static void count_row(struct quench_collection *result, const json_t *row)
{
    const json_t *messages = json_object_get(row, "messages");
    bool reasons = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        reasons |= json_object_get(message, "reasoning_content") != NULL;
        result->tool_calls += (int64_t)json_array_size(json_object_get(message, "tool_calls"));
    }
    result->chats++;
    result->reasoning_chats += reasons;
    result->tokens += min64(json_integer_value(json_object_get(row, "tokens")), INT32_MAX);
}

/* ---- The file ---- */

/* Counts the row, and takes its prompt off the list. */
static enum quench_status take_row(struct collecting *self, const json_t *row)
{
    const char *path = self->request->output;
    const char *hash = json_string_value(json_object_get(row, "prompt_hash"));
    const char *model = json_string_value(json_object_get(row, "model"));
    if (!hash || !model)
        return FAIL_INPUT(self->error,
                          "%s has a line that quench collect did not write, after %" PRId64
                          " chats: name another file with -o",
                          path, self->result->chats);
    if (strcmp(model, self->result->model) != 0)
        return FAIL_INPUT(self->error,
                          "%s holds the answers of '%.100s', and the server's model is '%.100s': "
                          "name another file with -o",
                          path, model, self->result->model);
    void *prompt = json_object_iter_at(self->prompts, hash);
    self->nulls += prompt && !json_is_null(json_object_iter_value(prompt));
    json_object_iter_set_new(self->prompts, prompt, json_null());
    count_row(self->result, row);
    return QUENCH_OK;
}

/* Leaves self->size behind the last whole row. One that a crash cut short is passed over. */
static enum quench_status take_rows(struct collecting *self, const char *text, int64_t size)
{
    for (const char *line = text + strspn(text, "\r\n"); line < text + size;) {
        const char *end = memchr(line, '\n', (size_t)(text + size - line));
        int64_t length = (end ? end : text + size) - line;
        json_error_t fault;
        json_t *row = json_loadb(line, (size_t)length, JSON_ALLOW_NUL, &fault);
        if (!row && json_error_code(&fault) == json_error_out_of_memory)
            return FAIL_MEMORY(self->error);
        if (!row && !end && !strncmp(line, ROW_START, (size_t)min64(length, sizeof ROW_START - 1)))
            break;
        enum quench_status status = take_row(self, row);
        json_decref(row);
        TRY(status);
        self->size = line + length - text;
        line += length + strspn(line + length, "\r\n");
    }
    return QUENCH_OK;
}

static enum quench_status resume(struct collecting *self)
{
    const char *path = self->request->output;
    struct stat facts;
    if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode))
        return FAIL_INPUT(self->error,
                          "%s is no plain file, which resuming needs: name one with -o", path);
    TRY(file_open(&self->file, path, FILE_UPDATE, self->error));
    if (!lock_take(&self->file, 0))
        return FAIL_INPUT(self->error, "another quench collect is writing %s: wait for it", path);
    int64_t size = file_size(&self->file);
    if (size > GIB)
        return FAIL_INPUT(self->error, "%s is over 1 GiB: name another file with -o", path);
    char *text = NEW(char, size + 1);
    enum quench_status status =
        text ? file_read(&self->file, 0, text, size, self->error) : FAIL_MEMORY(self->error);
    if (status == QUENCH_OK)
        status = take_rows(self, text, size);
    free(text);
    TRY(status);
    if (self->size)
        TRY(file_write(&self->file, self->size++, "\n", 1, self->error));
    return file_resize(&self->file, self->size, self->error);
}

static enum quench_status append(struct collecting *self, const json_t *row,
                                 struct quench_error *error)
{
    char *line = json_dumps(row, 0);
    if (!line)
        return FAIL_MEMORY(error);
    int64_t length = (int64_t)strlen(line) + 1;
    line[length - 1] = '\n';
    enum quench_status status = file_write(&self->file, self->size, line, length, error);
    free(line);
    if (status != QUENCH_OK) {
        file_resize(&self->file, self->size, &(struct quench_error){0});
        return status;
    }
    self->size += length;
    self->refusals = 0;
    self->result->new_chats++;
    count_row(self->result, row);
    return QUENCH_OK;
}

/* ---- Asking ---- */

static bool is_going(void *context)
{
    return !((struct collecting *)context)->ending;
}

/*
 * Called with the lock, as the next two are. Gives QUENCH_OK unless the server seems to refuse
 * everything. Prompts that an earlier call went past tell nothing of that, and come in a row.
 */
static enum quench_status skip_prompt(struct collecting *self, enum quench_status status,
                                      bool passed_before, struct quench_error *error)
{
    if (!self->result->skipped++)
        self->result->first_skipped = *error;
    if (passed_before || ++self->refusals < MOST_REFUSALS_IN_A_ROW)
        return QUENCH_OK;
    error_prefix(error, "%d prompts in a row were refused", self->refusals);
    return status;
}

/* Moves `next` past the prompts that the file has. */
static bool has_prompt(struct collecting *self)
{
    for (; self->next && json_is_null(json_object_iter_value(self->next)); self->nulls--)
        self->next = json_object_iter_next(self->prompts, self->next);
    return self->next;
}

/* The first failure ends the collection. */
static void conclude(struct collecting *self, enum quench_status status,
                     const struct quench_error *error)
{
    if (status != QUENCH_OK && !self->ending) {
        self->status = status;
        *self->error = *error;
    }
    if (status != QUENCH_OK || self->result->tokens >= self->request->tokens)
        self->ending = true;
}

static void *ask_prompts(void *context)
{
    struct collecting *self = context;
    struct server server = {self->request, is_going, .context = self};
    struct quench_error error;
    enum quench_status status = server_open(&server, &error);
    pthread_mutex_lock(&self->lock);
    for (conclude(self, status, &error); has_prompt(self) && !self->ending;) {
        bool passed_before = self->nulls > 0;
        json_t *prompt = json_object_iter_value(self->next);
        json_t *row = json_pack("{ssss}", "prompt_hash", json_object_iter_key(self->next), "model",
                                self->result->model);
        self->next = json_object_iter_next(self->prompts, self->next);
        pthread_mutex_unlock(&self->lock);
        status = dialogue_hold(&server, self->settings, prompt, row, &error);
        pthread_mutex_lock(&self->lock);
        if (status == QUENCH_OK && self->result->tokens < self->request->tokens)
            status = append(self, row, &error);
        else if (status != QUENCH_OK && server.refused && !self->ending)
            status = skip_prompt(self, status, passed_before, &error);
        conclude(self, status, &error);
        json_decref(row);
    }
    pthread_mutex_unlock(&self->lock);
    server_close(&server);
    self->running--;
    return NULL;
}

static bool report(void *context)
{
    struct collecting *self = context;
    char what[96];
    pthread_mutex_lock(&self->lock);
    int64_t tokens = self->result->tokens, wanted = self->request->tokens;
    snprintf(what, sizeof what, "%" PRId64 " chats, %" PRId64 " of %" PRId64 " tokens",
             self->result->chats, tokens, wanted);
    pthread_mutex_unlock(&self->lock);
    return self->observer->progress(self->observer->context, what, tokens, wanted);
}

static enum quench_status ask_all(struct collecting *self)
{
    pthread_t *threads = NEW(pthread_t, self->request->parallel);
    int started = 0;
    self->next = json_object_iter(self->prompts);
    for (; threads && started < self->request->parallel; started++, self->running++)
        if (pthread_create(&threads[started], NULL, ask_prompts, self))
            break;
    for (; self->running > 0; usleep(20000)) {
        struct quench_error error;
        enum quench_status status =
            report(self) ? QUENCH_OK : FAIL(&error, QUENCH_STOPPED, "stopped");
        pthread_mutex_lock(&self->lock);
        conclude(self, status, &error);
        pthread_mutex_unlock(&self->lock);
    }
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    free(threads);
    if (!started)
        return FAIL_MEMORY(self->error);
    if (self->status == QUENCH_OK && !self->result->chats) {
        *self->error = self->result->first_skipped;
        error_prefix(self->error, "no prompt was answered");
        return QUENCH_FAILED;
    }
    return self->status;
}

/* ---- Setting up ---- */

/* A server with one model needs no --model. */
static enum quench_status find_model(struct collecting *self, struct server *server)
{
    struct quench_collection *result = self->result;
    json_t *reply = NULL;
    if (!self->request->model)
        TRY(server_ask(server, "models", NULL, &reply, self->error));
    const json_t *models = json_object_get(reply, "data");
    const char *name = self->request->model;
    char names[200] = "";
    for (size_t i = 0; i < json_array_size(models); i++) {
        name = json_string_value(json_object_get(json_array_get(models, i), "id"));
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : ": ", name ? name : "?");
    }
    enum quench_status status = QUENCH_OK;
    if (!name || json_array_size(models) > 1)
        status = FAIL_INPUT(self->error, "%s lists %zu models%s; name one with --model",
                            server->base, json_array_size(models), names);
    else if (snprintf(result->model, sizeof result->model, "%s", name) >=
                 (int)sizeof result->model ||
             json_object_set_new(self->settings, "model", json_string(name)))
        status = FAIL_INPUT(self->error, "the model's name must be UTF-8, and under 256 bytes");
    json_decref(reply);
    return status;
}

static enum quench_status make_settings(struct collecting *self)
{
    const struct quench_collect_request *request = self->request;
    json_error_t fault;
    json_t *extra = json_loads(request->extra_body ? request->extra_body : "{}", 0, &fault);
    self->settings = extra;
    if (!json_is_object(extra))
        return FAIL_INPUT(self->error,
                          "--extra-body must be a JSON object, such as "
                          "'{\"temperature\": 0.7}'%s%s",
                          extra ? "" : ": ", extra ? "" : fault.text);
    if (json_object_get(extra, "messages") || json_object_get(extra, "model") ||
        json_object_get(extra, "tools") || json_is_true(json_object_get(extra, "stream")))
        return FAIL_INPUT(self->error, "--extra-body cannot set messages, model, tools or stream");
    if (!json_object_get(extra, "max_tokens") && !json_object_get(extra, "max_completion_tokens") &&
        json_object_set_new(extra, "max_tokens", json_integer(request->max_tokens)))
        return FAIL_MEMORY(self->error);
    return QUENCH_OK;
}

static enum quench_status collect(struct collecting *self, struct server *server)
{
    const struct quench_collect_request *request = self->request;
    TRY(make_settings(self));
    TRY(server_open(server, self->error));
    TRY(prompts_load(&request->prompts, max64(request->tokens / FEWEST_TOKENS_IN_CHAT, 4 * KIB),
                     self->observer, self->prompts, self->error));
    TRY(find_model(self, server));
    bool existed = path_exists(request->output);
    TRY(resume(self));
    enum quench_status status = ask_all(self);
    struct quench_error cause = *self->error;
    if (!existed && !self->size)
        path_remove(request->output, &cause);
    else if (status != QUENCH_OK && self->size)
        error_set(self->error, status,
                  "%s; %s has %" PRId64 " chats, and the same command goes on from there",
                  cause.message, request->output, self->result->chats);
    TRY(status);
    return file_sync(&self->file, self->error);
}

enum quench_status quench_collect(const struct quench_collect_request *request,
                                  const struct quench_observer *observer,
                                  struct quench_collection *result, struct quench_error *error)
{
    *result = (struct quench_collection){0};
    struct collecting self = {request,
                              observer,
                              result,
                              .prompts = json_object(),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .error = error};
    struct server server = {request, report, .context = &self};
    enum quench_status status = self.prompts ? collect(&self, &server) : FAIL_MEMORY(error);
    server_close(&server);
    file_close(&self.file);
    json_decref(self.settings);
    json_decref(self.prompts);
    return status;
}
