#include "src/profile_report.h"

#include <stdlib.h>
#include <string.h>

#include "src/json.h"
#include "src/table.h"

enum { BAR_WIDTH = 20 };

/* The rows from `first` up to `end`. */
struct device_rows {
    int first, end;
    struct quench_profile_row sum;
};

/* Moves `rows`, which starts as {0}, on to the next device's. False at the end. */
static bool next_device(struct device_rows *rows)
{
    struct quench_profile_row row, *sum = &rows->sum;
    rows->first = rows->end;
    if (!quench_profile_row(rows->end++, sum))
        return false;
    for (; quench_profile_row(rows->end, &row) && strcmp(row.device, sum->device) == 0;
         rows->end++) {
        sum->seconds += row.seconds;
        sum->host_seconds += row.host_seconds;
    }
    return true;
}

static json_t *device_value(const struct device_rows *rows)
{
    json_t *object = json_object(), *operations = json_array();
    struct quench_profile_row row;
    for (int i = rows->first; i < rows->end && quench_profile_row(i, &row); i++) {
        json_t *operation = json_object();
        JSON_ADD(operation, &row, operation, json_text);
        JSON_ADD(operation, &row, calls, json_integer);
        JSON_ADD(operation, &row, seconds, json_figure);
        JSON_ADD(operation, &row, host_seconds, json_figure);
        json_append(&operations, operation);
    }
    JSON_ADD(object, &rows->sum, device, json_text);
    JSON_ADD(object, &rows->sum, open_seconds, json_figure);
    JSON_ADD(object, &rows->sum, seconds, json_figure);
    JSON_ADD(object, &rows->sum, host_seconds, json_figure);
    json_add(&object, "operations", operations);
    return object;
}

static enum quench_status print_device(struct call *call, const struct device_rows *rows)
{
    const struct quench_profile_row *sum = &rows->sum;
    struct quench_profile_row row;
    text_heading("Profile of %s: at work for %s of %s s", SAFE(sum->device),
                 FIXED(sum->seconds, 3, ""), FIXED(sum->open_seconds, 3, ""));
    struct text_table table = {.alignment = "lrrrrl"};
    table_add(&table, "operation\tcalls\thost, s\tdevice, s\tshare\t\n");
    for (int i = rows->first; i < rows->end && quench_profile_row(i, &row); i++) {
        double share = sum->seconds > 0 ? row.seconds / sum->seconds : 0;
        table_add(&table, "%s\t%s\t%s\t%s\t%s\t%s\n", row.operation, COUNT(row.calls),
                  FIXED(row.host_seconds, 3, ""), FIXED(row.seconds, 3, ""),
                  FIXED(100 * share, 1, "%"), BAR(share, BAR_WIDTH));
    }
    return table_print(call, &table);
}

enum quench_status profile_start(struct call *call)
{
    if (!call_switch(call, "profile"))
        return QUENCH_OK;
    if (call_switch(call, "detach") || call_switch(call, "queue"))
        return FAIL_USAGE(call, "--profile reports when the work ends, so it cannot go with "
                                "--detach or --queue: leave one out");
    quench_profile_start();
    return QUENCH_OK;
}

enum quench_status profile_print(struct call *call)
{
    for (struct device_rows rows = {0}; next_device(&rows);)
        TRY(print_device(call, &rows));
    return QUENCH_OK;
}

void profile_add(const struct call *call, json_t **object)
{
    if (!call_switch(call, "profile"))
        return;
    json_t *devices = json_array();
    for (struct device_rows rows = {0}; next_device(&rows);)
        json_append(&devices, device_value(&rows));
    json_add(object, "profile", devices);
}

/* The engine writes such JSON itself, so one more member means reading that back. */
enum quench_status profile_report_json(struct call *call, json_writer *write, const void *context)
{
    if (!call_switch(call, "profile"))
        return write(call, context, stdout);
    char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return FAIL_MEMORY(call);
    enum quench_status status = write(call, context, stream);
    fclose(stream);
    json_t *value = status == QUENCH_OK ? json_loadb(text, length, JSON_ALLOW_NUL, NULL) : NULL;
    free(text);
    TRY(status);
    if (!json_is_array(value)) {
        profile_add(call, &value);
        return json_report(call, value);
    }
    json_t *array = json_array();
    for (size_t i = 0; i < json_array_size(value); i++) {
        json_t *object = json_copy(json_array_get(value, i));
        profile_add(call, &object);
        json_append(&array, object);
    }
    json_decref(value);
    return json_report(call, array);
}
