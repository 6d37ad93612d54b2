#include "engine/publish/page.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/audit/markdown.h"
#include "engine/base/memory.h"
#include "engine/formats/docs.h"
#include "engine/formats/gguf/types.h"
#include "engine/recipe/recipe.h"
#include "engine/recipe/serving.h"
#include "engine/run/provenance.h"
#include "engine/text/sources.h"

enum { MOST_SCHEMES = 32 };

static bool is_whole_repository(const struct page_entry *entry)
{
    return entry->path && strcmp(entry->path, ".") == 0;
}

static void put_name(struct builder *text, const struct page_entry *entry)
{
    const char *name = path_name(entry->detail->run.output);
    if (!entry->path || is_whole_repository(entry)) {
        markdown_quote(text, name);
        builder_format(text, entry->path ? "" : " (not in this repository)");
        return;
    }
    markdown_link(text, name, entry->path);
    if (entry->part_count > 1)
        builder_format(text, " (%d parts)", entry->part_count);
}

/* `on` is NULL where no run has been evaluated. */
static void put_table(struct builder *text, const struct page *page,
                      const struct quench_evaluation *on)
{
    builder_format(text, "| File | Size | Bits per weight |%s\n|---|--:|--:|%s\n",
                   on ? " Mean KL | 99.9% KL | Perplexity | Same top token |" : "",
                   on ? "--:|--:|--:|--:|" : "");
    bool overlaps = false;
    for (int i = 0; i < page->comparison->run_count; i++) {
        const struct quench_run *run = &page->entries[i].detail->run;
        const struct quench_evaluation *own =
            on ? quench_run_evaluation(run, on->fingerprint) : NULL;
        builder_format(text, "| ");
        put_name(text, &page->entries[i]);
        builder_format(text, " | %s | %.2f |", quench_format_size(run->output_bytes).text,
                       run->bits_per_weight);
        if (own) {
            builder_format(text, " %.4g ± %.2g%s |", own->kl_mean, own->kl_error,
                           own->overlaps ? " †" : "");
            if (!isnan(own->kl_p999))
                builder_format(text, " %.3g", own->kl_p999);
            builder_format(text, " | %.3f | %.1f%% |", own->perplexity, 100 * own->top1_agreement);
            overlaps |= own->overlaps;
        }
        builder_format(text, on && !own ? " not measured | | | |\n" : "\n");
    }
    if (overlaps)
        builder_format(text, "\n† The text overlaps its calibration text, which flatters it.\n");
}

static void put_results(struct builder *text, const struct page *page)
{
    const struct quench_comparison *comparison = page->comparison;
    builder_format(text, "\n## Files\n\n");
    if (!comparison->text_count)
        put_table(text, page, NULL);
    else
        builder_format(text, "KL divergence is from the original model's next-token distribution, "
                             "in nats. Lower is better.\n");
    for (int i = 0; i < comparison->text_count; i++) {
        const struct quench_evaluation *on = &comparison->texts[i];
        builder_format(text, "\nOn ");
        markdown_quote(text, on->text);
        builder_format(text, " (%" PRId64 " tokens), where the original's perplexity is %.3f:\n\n",
                       on->tokens, on->reference_perplexity);
        put_table(text, page, on);
        if (i == 0 && page->has_plot)
            builder_format(text, "\n![KL divergence against size](" PAGE_PLOT ")\n");
    }
}

static void put_serving(struct builder *text, const struct page *page)
{
    for (int i = 0, count = 0; i < page->comparison->run_count; i++) {
        if (!page->entries[i].serve || !*page->entries[i].serve)
            continue;
        if (!count++)
            builder_format(text, "\n## Serving\n\nIn the downloaded folder:\n\n");
        markdown_code(text, page->entries[i].serve);
    }
}

/* The most used first. */
static void put_schemes(struct builder *text, const struct quench_run_detail *detail)
{
    const char *names[MOST_SCHEMES];
    int counts[MOST_SCHEMES] = {0}, count = 0;
    for (int i = 0; i < detail->module_count; i++) {
        int at = 0;
        while (at < count && strcmp(names[at], detail->modules[i].scheme) != 0)
            at++;
        if (at == count && count < MOST_SCHEMES)
            names[count++] = detail->modules[i].scheme;
        if (at < count)
            counts[at]++;
    }
    for (int listed = 0; listed < count; listed++) {
        int most = 0;
        for (int i = 1; i < count; i++)
            most = counts[i] > counts[most] ? i : most;
        builder_format(text, "%s%d × ", listed ? ", " : "", counts[most]);
        markdown_quote(text, names[most]);
        counts[most] = 0;
    }
}

static void put_source_names(struct builder *text, const char *before, const char *sources)
{
    char *names = sources_names(sources, true);
    text->failed |= !names;
    builder_format(text, "%s", before);
    markdown_quote(text, names ? names : "");
    free(names);
}

static void put_method(struct builder *text, const struct page_entry *entry)
{
    const struct quench_run *run = &entry->detail->run;
    const char *calibration = recipe_text(entry->recipe, KEY_CALIB);
    markdown_quote(text, strcmp(run->method, METHOD_EXTERNAL) ? run->method : "unknown");
    if (recipe_text(entry->recipe, KEY_IMATRIX)) {
        put_source_names(text, ", by ", recipe_text(entry->recipe, KEY_IMATRIX));
    } else if (run->calibration_tokens) {
        builder_format(text, ", on %" PRId64 " tokens", run->calibration_tokens);
        put_source_names(text, " of ", calibration ? calibration : "quench's bundled text");
    }
    if (recipe_switch(entry->recipe, KEY_ROTATE))
        builder_format(text, ", rotated");
    if (recipe_text(entry->recipe, KEY_ADAPTER))
        put_source_names(text, ", after merging ", recipe_text(entry->recipe, KEY_ADAPTER));
}

static bool needs_ik(const struct page_entry *entry)
{
    enum gguf_type type;
    for (int i = 0; entry->path && entry->part_count && i < entry->detail->module_count; i++)
        if (gguf_type_find(entry->detail->modules[i].scheme, &type) && gguf_is_ik(type))
            return true;
    return false;
}

/* What a reader must know before downloading. */
static void put_requirements(struct builder *text, const struct page *page)
{
    bool rotated = false, forked = false;
    for (int i = 0; i < page->comparison->run_count; i++) {
        const struct page_entry *entry = &page->entries[i];
        rotated |= entry->path && recipe_switch(entry->recipe, KEY_ROTATE);
        if (!needs_ik(entry))
            continue;
        builder_format(text, "%s",
                       forked ? ", " : "\n**Only " IK_LLAMA_CPP ", and not llama.cpp, loads ");
        markdown_quote(text, path_name(entry->detail->run.output));
        forked = true;
    }
    if (forked)
        builder_format(text, ".**\n");
    if (rotated)
        builder_format(text, "\n**Files with " ROTATION_NEEDS ".**\n");
}

static void put_making(struct builder *text, const struct page *page)
{
    builder_format(text, "\n## How each file was made\n\n"
                         "| File | Method | Quantized matrices |\n|---|---|---|\n");
    for (int i = 0; i < page->comparison->run_count; i++) {
        const struct page_entry *entry = &page->entries[i];
        if (!entry->path)
            continue;
        builder_format(text, "| ");
        markdown_quote(text, path_name(entry->detail->run.output));
        builder_format(text, " | ");
        put_method(text, entry);
        builder_format(text, " | ");
        put_schemes(text, entry->detail);
        builder_format(text, " |\n");
    }
    builder_format(text, "\nA file of quench's carries its recipe and checksums. `quench recipe "
                         "--recipe FILE` prints the\nrecipe, and `quench verify FILE` checks a "
                         "download.\n");
    for (int i = 0; i < page->comparison->run_count; i++) {
        const struct page_entry *entry = &page->entries[i];
        if (!entry->path || strcmp(entry->detail->run.method, METHOD_EXTERNAL) == 0)
            continue;
        char *yaml = recipe_portable_yaml(entry->recipe);
        text->failed |= !yaml;
        builder_format(text,
                       "\n<details><summary>The recipe of the file of %.2f bits per weight"
                       "</summary>\n\n",
                       entry->detail->run.bits_per_weight);
        markdown_code(text, yaml ? yaml : "");
        builder_format(text, "\n</details>\n");
        free(yaml);
    }
}

void page_write(const struct page *page, struct builder *text)
{
    builder_format(text, PAGE_BEGIN "\n\n# ");
    markdown_quote(text, page->title);
    builder_format(text, "\n\n");
    if (page->base_model) {
        builder_format(text, "[");
        markdown_quote(text, page->base_model);
        builder_format(text, "](https://huggingface.co/%s), quantized", page->base_model);
    }
    builder_format(text, "%s with quench " PACKAGE_VERSION ".\n",
                   page->base_model ? "" : "Quantized");
    put_requirements(text, page);
    put_results(text, page);
    put_serving(text, page);
    put_making(text, page);
    builder_format(text, "\n" PAGE_END);
}
