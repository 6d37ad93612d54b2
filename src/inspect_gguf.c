#include "src/inspect_gguf.h"

#include <inttypes.h>
#include <string.h>

#include "src/json.h"
#include "src/table.h"
#include "src/tensor_report.h"

enum { MOST_TYPES = 64 };

/* The tensors of one type. */
struct share {
    const char *type;
    int tensor_count;
    int64_t bytes;
};

static int find_shares(const struct quench_gguf *file, struct share shares[MOST_TYPES])
{
    int count = 0;
    for (int i = 0; i < quench_gguf_info(file)->tensor_count; i++) {
        struct quench_tensor tensor = quench_gguf_tensor(file, i);
        int at = 0;
        while (at < count && strcmp(shares[at].type, tensor.type) != 0)
            at++;
        if (at == MOST_TYPES)
            continue;
        if (at == count)
            shares[count++] = (struct share){.type = tensor.type};
        shares[at].tensor_count++;
        shares[at].bytes += tensor.bytes;
    }
    return count;
}

static struct quench_tensor tensor_at(const void *file, int index)
{
    return quench_gguf_tensor(file, index);
}

static enum quench_status print_shares(struct call *call, const struct quench_gguf *file)
{
    struct share shares[MOST_TYPES];
    struct text_table table = {.alignment = "lrrrl"};
    putchar('\n');
    table_add(&table, "type\ttensors\tsize\tshare\t\n");
    for (int i = 0, count = find_shares(file, shares); i < count; i++) {
        double share = (double)shares[i].bytes / (double)quench_gguf_info(file)->bytes;
        table_add(&table, "%s\t%s\t%s\t%s\t%s\n", shares[i].type, COUNT(shares[i].tensor_count),
                  SIZE(shares[i].bytes), FIXED(100 * share, 1, "%"), BAR(share, 10));
    }
    return table_print(call, &table);
}

static enum quench_status print_file(struct call *call, const struct quench_gguf *file)
{
    const struct quench_gguf_info *info = quench_gguf_info(file);
    text_title("%s", info->source);
    if (*info->name)
        text_field("name", "%s", SAFE(info->name));
    text_field("architecture", "%s, %d layers, hidden size %" PRId64 ", vocabulary %s",
               SAFE(info->architecture), info->layer_count, info->hidden_size,
               COUNT(info->vocabulary_size));
    if (info->expert_count)
        text_field("experts", "%d in each MoE layer", info->expert_count);
    text_field("parameters", "%s", COUNT(info->parameters));
    text_field("tensors", "%s, %s, mostly %s", COUNT(info->tensor_count), SIZE(info->bytes),
               info->type);
    text_field("scheme", "%s, %s bits per weight", info->scheme,
               FIXED(info->bits_per_weight, 2, ""));
    if (info->part_count > 1)
        text_field("parts", "%d", info->part_count);
    if (*info->tokenizer)
        text_field("tokenizer", "%s, pre-tokenizer %s, %s chat template", SAFE(info->tokenizer),
                   *info->pre_tokenizer ? SAFE(info->pre_tokenizer) : "not named",
                   info->has_chat_template ? "with a" : "no");
    TRY(print_shares(call, file));
    return call_switch(call, "tensors") ? tensors_print(call, tensor_at, file, info->tensor_count)
                                        : QUENCH_OK;
}

static json_t *shares_value(const struct quench_gguf *file)
{
    struct share shares[MOST_TYPES];
    json_t *all = json_array();
    for (int i = 0, count = find_shares(file, shares); i < count; i++) {
        json_t *object = json_object();
        JSON_ADD(object, &shares[i], type, json_text);
        JSON_ADD(object, &shares[i], tensor_count, json_integer);
        JSON_ADD(object, &shares[i], bytes, json_integer);
        json_append(&all, object);
    }
    return all;
}

static json_t *file_value(const struct call *call, const struct quench_gguf *file)
{
    const struct quench_gguf_info *info = quench_gguf_info(file);
    json_t *object = json_object();
    JSON_ADD(object, info, source, json_text);
    JSON_ADD(object, info, architecture, json_text);
    JSON_ADD(object, info, parameters, json_integer);
    JSON_ADD(object, info, tensor_count, json_integer);
    JSON_ADD(object, info, bytes, json_integer);
    JSON_ADD(object, info, type, json_text);
    JSON_ADD(object, info, scheme, json_text);
    JSON_ADD(object, info, bits_per_weight, json_figure);
    JSON_ADD(object, info, name, json_text);
    JSON_ADD(object, info, layer_count, json_integer);
    JSON_ADD(object, info, expert_count, json_integer);
    JSON_ADD(object, info, hidden_size, json_integer);
    JSON_ADD(object, info, vocabulary_size, json_integer);
    JSON_ADD(object, info, part_count, json_integer);
    JSON_ADD(object, info, tokenizer, json_text);
    JSON_ADD(object, info, pre_tokenizer, json_text);
    JSON_ADD(object, info, has_chat_template, json_boolean);
    json_add(&object, "types", shares_value(file));
    if (call_switch(call, "tensors"))
        json_add(&object, "tensors", tensors_value(tensor_at, file, info->tensor_count));
    return object;
}

enum quench_status inspect_gguf(struct call *call, const char *path)
{
    struct quench_gguf *file;
    TRY(quench_gguf_open(path, &file, &call->error));
    enum quench_status status =
        call->json ? json_report(call, file_value(call, file)) : print_file(call, file);
    quench_gguf_close(file);
    return status;
}
