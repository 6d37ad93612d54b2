/* Makes a folder of outputs fit to upload: its README.md, the plot, and the source's licence. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/audit/listing.h"
#include "engine/audit/origin.h"
#include "engine/base/folder.h"
#include "engine/base/memory.h"
#include "engine/base/numbers.h"
#include "engine/base/replace.h"
#include "engine/formats/container.h"
#include "engine/formats/docs.h"
#include "engine/formats/hf/side_list.h"
#include "engine/formats/output_adapter.h"
#include "engine/formats/parts.h"
#include "engine/hub/cache.h"
#include "engine/model/files.h"
#include "engine/publish/page.h"
#include "engine/run/provenance.h"
#include "engine/store/export.h"

struct repository {
    struct quench_model_card card; /* first, so that one pointer is the other */
    struct region region;
    const struct quench_model_card_request *asked;
    struct quench_store *store;
    const char *folder; /* absolute */
    struct quench_run_list *list;
    struct quench_comparison *comparison;
    struct page_entry *entries;
    const struct page_entry *first; /* of those in the folder */
    struct quench_model *model;     /* NULL if it is gone */
    struct model_name base;
    json_t *files; /* their names -> whether each is a folder */
    const char *warnings[4];
};

static const char *adopt(struct repository *self, char *text)
{
    self->region.failed |= !text;
    const char *copy = region_text(&self->region, text ? text : "");
    free(text);
    return copy;
}

/* From the folder; NULL if it lies elsewhere. */
static const char *relative(const struct repository *self, const char *path)
{
    size_t length = strlen(self->folder);
    if (!string_starts_with(path, self->folder))
        return NULL;
    return !path[length] ? "." : path[length] == '/' ? path + length + 1 : NULL;
}

static void add_file(struct repository *self, const char *path)
{
    self->region.failed |= json_object_set_new_nocheck(self->files, relative(self, path),
                                                       json_boolean(path_is_folder(path))) != 0;
}

static void warn(struct repository *self, const char *text)
{
    self->warnings[self->card.warning_count++] = text;
}

/* ---- Which runs ---- */

static bool is_there(const struct quench_run *run)
{
    return path_is_folder(run->output) || quench_is_gguf(run->output);
}

static bool holds_model(const struct quench_run *run)
{
    return run->status == QUENCH_RUN_DONE && format_holds_model(run->format);
}

static bool is_chosen(const struct repository *self, int index)
{
    const struct quench_run *runs = self->list->runs, *run = &runs[index];
    for (int i = 0; i < self->asked->run_count; i++)
        if (self->asked->runs[i] == run->id)
            return true;
    if (!self->asked->whole_folder || !holds_model(run) || !relative(self, run->output))
        return false;
    for (int newer = 0; newer < index; newer++)
        if (holds_model(&runs[newer]) && strcmp(runs[newer].output, run->output) == 0)
            return false;
    return is_there(run);
}

static int by_size(const void *left, const void *right)
{
    const struct quench_run *a = left, *b = right;
    return a->output_bytes != b->output_bytes ? (a->output_bytes > b->output_bytes ? 1 : -1)
                                              : strcmp(a->output, b->output);
}

static enum quench_status choose_folder(struct repository *self, struct quench_error *error)
{
    const struct quench_model_card_request *asked = self->asked;
    for (int i = 0; i < asked->run_count; i++) {
        struct stored_run *stored;
        TRY(store_load_run(self->store, asked->runs[i], &stored, error));
        const char *output = stored->run.output;
        bool usable = holds_model(&stored->run);
        if (i == 0 && !asked->folder)
            self->folder =
                adopt(self, asked->run_count == 1 && path_is_folder(output) ? string_copy(output)
                                                                            : path_parent(output));
        store_run_free(stored);
        if (!usable)
            return FAIL_INPUT(error, "run %" PRId64 " has not written a whole model: leave it out",
                              asked->runs[i]);
    }
    if (!self->folder)
        self->folder = adopt(self, path_absolute(asked->folder ? asked->folder : "."));
    return region_status(&self->region, error);
}

static enum quench_status compare_chosen(struct repository *self, struct quench_error *error)
{
    TRY(quench_store_runs(self->store, &self->list, error));
    struct quench_run *runs = REGION_NEW(&self->region, struct quench_run, self->list->count);
    int64_t *ids = REGION_NEW(&self->region, int64_t, self->list->count);
    if (!runs || !ids)
        return FAIL_MEMORY(error);
    int count = 0, inside = 0;
    for (int i = 0; i < self->list->count; i++)
        if (is_chosen(self, i))
            runs[count++] = self->list->runs[i];
    qsort(runs, (size_t)count, sizeof *runs, by_size);
    for (int i = 0; i < count; i++) {
        ids[i] = runs[i].id;
        inside += relative(self, runs[i].output) != NULL;
    }
    if (!inside)
        return FAIL_INPUT(error,
                          "%s holds the output of no %s run: `quench runs` lists them, and "
                          "`quench eval FILE --reference MODEL` adds a file that has moved",
                          self->folder, count ? "such" : "finished");
    TRY(quench_compare(self->store, ids, count, &self->comparison, error));
    return self->comparison->one_source
               ? QUENCH_OK
               : FAIL_INPUT(error,
                            "%s, and a card is of one model: name the runs that belong on it",
                            self->comparison->warnings[0]);
}

/* ---- Their files ---- */

static enum quench_status find_parts(struct repository *self, struct page_entry *entry,
                                     struct quench_error *error)
{
    const char *output = entry->detail->run.output;
    struct quench_gguf *file;
    TRY(quench_gguf_open(output, &file, error));
    entry->part_count = quench_gguf_info(file)->part_count;
    quench_gguf_close(file);
    for (int part = entry->part_count - 1; part >= 0; part--) {
        const char *path = adopt(self, parts_path(output, part, entry->part_count));
        entry->path = relative(self, path);
        add_file(self, path);
    }
    const char *mmproj = adopt(self, listing_find_mmproj(output));
    const char *adapter = region_format(&self->region, "%s." OUTPUT_ADAPTER_FOLDER, output);
    if (path_exists(adapter))
        add_file(self, adapter);
    if (path_exists(mmproj)) {
        entry->mmproj = relative(self, mmproj);
        add_file(self, mmproj);
    }
    return region_status(&self->region, error);
}

/* An evaluation has hashed the output, so to see that it is still that one costs nothing. */
static enum quench_status check_output(const struct repository *self, const struct quench_run *run,
                                       struct quench_error *error)
{
    if (!is_there(run))
        return FAIL_INPUT(error, "%s, the output of run %" PRId64 ", is gone: leave that run out",
                          run->output, run->id);
    struct provenance provenance = {.store = self->store, .path = run->output};
    enum quench_status status =
        run->evaluation_count ? provenance_find(&provenance, run->id, NULL, error) : QUENCH_OK;
    store_run_free(provenance.stored);
    return status;
}

static enum quench_status open_entries(struct repository *self, struct quench_error *error)
{
    self->entries = REGION_NEW(&self->region, struct page_entry, self->comparison->run_count);
    if (!self->entries)
        return FAIL_MEMORY(error);
    bool all_measured = true;
    for (int i = 0; i < self->comparison->run_count; i++) {
        struct page_entry *entry = &self->entries[i];
        entry->detail = self->comparison->runs[i];
        const struct quench_run *run = &entry->detail->run;
        all_measured &= run->evaluation_count > 0;
        if (!(entry->path = relative(self, run->output)))
            continue;
        TRY(check_output(self, run, error));
        TRY(quench_recipe_parse(run->recipe, &entry->recipe, error));
        if (path_is_folder(run->output))
            add_file(self, run->output);
        else
            TRY(find_parts(self, entry, error));
        self->first = self->first ? self->first : entry;
        self->card.output_count++;
    }
    if (!all_measured)
        warn(self, "not every file is evaluated: `quench eval RUN...` measures them, and `quench "
                   "card` then adds the figures");
    return QUENCH_OK;
}

/* ---- The source ---- */

/* As the plan gives it. Without the source there is no plan, and only a GGUF file's is known. */
static const char *serve_command(struct repository *self, const struct page_entry *entry)
{
    const struct quench_run *run = &entry->detail->run;
    struct quench_plan *plan = NULL;
    struct builder words = {0};
    builder_shell_word(&words, entry->path);
    if (entry->mmproj) {
        builder_format(&words, " --mmproj");
        builder_shell_word(&words, entry->mmproj);
    }
    const char *path = adopt(self, builder_finish(&words));
    path += *path == ' ';
    if (self->model && strcmp(run->method, METHOD_EXTERNAL) != 0)
        quench_plan_make_for(self->model, entry->recipe, (struct quench_token_count){0},
                             &(struct quench_resources){.device = "cpu"}, NULL, &plan,
                             &(struct quench_error){0});
    const char *command = plan ? adopt(self, quench_plan_serve_command(plan, path))
                          : entry->part_count
                              ? region_format(&self->region, "llama-server -m %s", path)
                              : NULL;
    quench_plan_free(plan);
    return command;
}

static enum quench_status open_source(struct repository *self, struct quench_error *error)
{
    const char *source = self->first->detail->run.model, *given = self->asked->base_model;
    self->base = hub_name_of(given ? given : source);
    enum quench_status status =
        quench_model_open(source, QUENCH_FETCH_CONFIG, NULL, &self->model, error);
    for (int i = 0; i < self->comparison->run_count; i++) {
        struct page_entry *entry = &self->entries[i];
        if (entry->path)
            entry->serve = serve_command(self, entry);
    }
    return status == QUENCH_BAD_INPUT ? QUENCH_OK : status; /* the page can do without it */
}

/* A folder of safetensors has them already. */
static enum quench_status copy_licences(struct repository *self, struct quench_error *error)
{
    struct side_list list;
    enum quench_status status =
        side_list_make(&(struct qconfig){.model = self->model}, &list, error);
    const char *name;
    json_t *from;
    json_object_foreach(list.paths, name, from)
    {
        if (status != QUENCH_OK || model_file_kind(name) != MODEL_FILE_LICENCE)
            continue;
        const char *to = region_format(&self->region, "%s/%s", self->folder, name);
        status = region_status(&self->region, error);
        if (status == QUENCH_OK && !path_exists(to))
            status = file_copy(json_string_value(from), to, error);
        if (status == QUENCH_OK)
            add_file(self, to);
    }
    side_list_free(&list);
    return status;
}

/* ---- The page ---- */

static json_t *default_front_matter(const struct repository *self)
{
    const char *format = self->first->detail->run.format;
    json_t *members = self->model ? origin_front_matter(self->model->folder) : json_object();
    json_object_del(members, "base_model");
    json_t *own = json_pack("{s:s*, s:s*, s:[s,s]}", "base_model",
                            *self->base.id ? self->base.id : NULL, "base_model_relation",
                            !*self->base.id                                     ? NULL
                            : quench_recipe_get(self->first->recipe, "adapter") ? "finetune"
                                                                                : "quantized",
                            "tags", format, "quench");
    const struct container *container = container_find(format);
    bool failed = container && container->hub_library &&
                  json_object_set_new(own, "library_name", json_string(container->hub_library));
    if (json_object_update_new(members, own) == 0 && !failed)
        return members;
    json_decref(members);
    return NULL;
}

static bool has_marks(const char *text)
{
    const char *begin = strstr(text, PAGE_BEGIN);
    return begin && strstr(begin, "\n" PAGE_END);
}

static bool holds_page(const char *path, const void *context)
{
    (void)context;
    char *text;
    bool own = quench_text_load(path, 16 * MIB, &text, &(struct quench_error){0}) == QUENCH_OK &&
               has_marks(text);
    free(text);
    return own;
}

static const struct file_kind PAGE_KIND = {"a page that `quench card` wrote", holds_page, NULL};

/* `old` has the marks, or is NULL. The caller frees. */
static char *compose(struct repository *self, const struct page *page, const char *old)
{
    struct builder text = {0};
    json_t *defaults = default_front_matter(self);
    json_t *given = json_pack("{s:s*, s:s*}", "base_model", self->asked->base_model, "license",
                              self->asked->license);
    if (self->asked->license) {
        json_object_del(defaults, "license_name");
        json_object_del(defaults, "license_link");
    }
    text.failed = !defaults || !given;
    const char *rest = front_matter_write(&text, old, given, defaults);
    json_decref(defaults);
    json_decref(given);
    builder_append(&text, "", 1);
    if (!text.failed && !strstr(text.text, "\nbase_model:"))
        warn(self, "the card names no base model, since the source is a local folder: `quench card "
                   "--base-model OWNER/NAME` adds it");
    if (!text.failed && !strstr(text.text, "\nlicense:"))
        warn(self, "the card names no licence, since the source's card has none: `quench card "
                   "--license ID` adds it");
    text.length -= !text.failed;
    const char *begin = rest ? strstr(rest, PAGE_BEGIN) : NULL;
    builder_format(&text, "%s%.*s", rest && rest != old ? "" : "\n\n",
                   begin ? (int)(begin - rest) : 0, begin ? rest : "");
    page_write(page, &text);
    builder_format(&text, "%s", begin ? strstr(begin, "\n" PAGE_END) + 1 + strlen(PAGE_END) : "\n");
    return builder_finish(&text);
}

static enum quench_status write_page(struct repository *self, const char *title,
                                     struct quench_error *error)
{
    struct page page = {self->comparison, self->entries, title,
                        *self->base.id ? self->base.id : NULL,
                        self->comparison->text_count && self->comparison->run_count > 1};
    const char *path = self->card.path = region_format(&self->region, "%s/README.md", self->folder);
    const char *plot = region_format(&self->region, "%s/" PAGE_PLOT, self->folder);
    TRY(region_status(&self->region, error));
    TRY(replace_check(path, PAGE_KIND, error));
    if (page.has_plot) {
        TRY(export_size_plot(self->comparison, plot, error));
        add_file(self, plot);
    }
    char *old = NULL;
    if (holds_page(path, NULL))
        TRY(quench_text_load(path, 16 * MIB, &old, error));
    char *text = compose(self, &page, old);
    enum quench_status status =
        text ? replace_save(path, PAGE_KIND, text, error) : FAIL_MEMORY(error);
    add_file(self, path);
    free(text);
    free(old);
    return status;
}

/* ---- Uploading ---- */

static enum quench_status refuse_stranger(void *files, const char *name, struct quench_error *error)
{
    (void)error;
    return json_object_get(files, name) ? QUENCH_OK : QUENCH_STOPPED;
}

/* The folder may be one of the user's own, so whatever else is in it stays behind. */
static const char *upload_command(struct repository *self, const char *title)
{
    struct builder line = {0};
    builder_format(&line, "hf upload ");
    for (const char *at = title; *at; at++)
        builder_append(&line, strchr(PLAIN_CHARACTERS, *at) && *at != '/' ? at : "_", 1);
    builder_shell_word(&line, self->folder);
    builder_format(&line, " .");
    bool all = json_object_get(self->files, ".") ||
               folder_visit(self->folder, NULL, refuse_stranger, self->files,
                            &(struct quench_error){0}) == QUENCH_OK;
    const char *name;
    json_t *is_folder;
    json_object_foreach(all ? NULL : self->files, name, is_folder)
    {
        builder_format(&line, " --include");
        builder_shell_word(
            &line, region_format(&self->region, json_is_true(is_folder) ? "%s/*" : "%s", name));
    }
    return adopt(self, builder_finish(&line));
}

static enum quench_status publish(struct repository *self, struct quench_error *error)
{
    TRY(quench_model_card_check(self->asked, error));
    TRY(choose_folder(self, error));
    TRY(compare_chosen(self, error));
    TRY(open_entries(self, error));
    TRY(open_source(self, error));
    const struct quench_run *run = &self->first->detail->run;
    bool is_output = json_object_get(self->files, ".");
    const struct container *container = container_find(run->format);
    const char *title = region_format(&self->region, "%s-%s", self->base.name,
                                      container && container->title ? container->title
                                      : is_output                   ? quench_run_tag(run).text
                                                                    : run->format);
    TRY(write_page(self, title, error));
    if (self->model && !is_output)
        TRY(copy_licences(self, error));
    self->card.upload = upload_command(self, title);
    return region_status(&self->region, error);
}

enum quench_status quench_model_card_check(const struct quench_model_card_request *request,
                                           struct quench_error *error)
{
    if (request->base_model && !hub_is_plain_id(request->base_model))
        return FAIL_INPUT(error, "--base-model takes a hub id such as OWNER/NAME, not '%s'",
                          request->base_model);
    if (request->license && !hub_is_word(request->license))
        return FAIL_INPUT(error, "--license takes the hub's name for one, such as apache-2.0");
    if (!request->folder || !path_is_folder(request->folder))
        return QUENCH_OK;
    char *path = string_format("%s/README.md", request->folder);
    enum quench_status status = path ? replace_check(path, PAGE_KIND, error) : FAIL_MEMORY(error);
    free(path);
    return status;
}

enum quench_status quench_model_card_write(struct quench_store *store,
                                           const struct quench_model_card_request *request,
                                           struct quench_model_card **result,
                                           struct quench_error *error)
{
    struct repository *self = NEW(struct repository, 1);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (struct repository){
        .card.warnings = self->warnings, .asked = request, .store = store, .files = json_object()};
    enum quench_status status = self->files ? publish(self, error) : FAIL_MEMORY(error);
    for (int i = 0; self->entries && i < self->comparison->run_count; i++)
        quench_recipe_free(self->entries[i].recipe);
    quench_comparison_free(self->comparison);
    quench_run_list_free(self->list);
    quench_model_close(self->model);
    json_decref(self->files);
    if (status == QUENCH_OK)
        *result = &self->card;
    else
        quench_model_card_free(&self->card);
    return status;
}

void quench_model_card_free(struct quench_model_card *card)
{
    if (card)
        region_free(&((struct repository *)card)->region);
    free(card);
}
