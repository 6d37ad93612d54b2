/*
 * Bytes that can be read by position: a file, memory, or a file at the hub. The first failure
 * sticks, so that parsers read straight through and check once.
 */
#ifndef QUENCH_TEXT_INPUT_INPUT_H
#define QUENCH_TEXT_INPUT_INPUT_H

#include "engine/base/file.h"

/* {0} is a closed input. */
struct input {
    char *name; /* for messages */
    int64_t size;
    const char *encoding; /* of text without a byte order mark; NULL for UTF-8 */
    enum quench_status status;
    struct quench_error *error;

    enum quench_status (*read)(const struct input *input, int64_t offset, void *bytes,
                               int64_t count);
    struct file file;
    void *context;
};

/* Close the input whatever the outcome. */
enum quench_status input_open_file(struct input *input, const char *path,
                                   struct quench_error *error);
/* The bytes must outlive the input. */
enum quench_status input_open_memory(struct input *input, const char *name, const void *bytes,
                                     int64_t count, struct quench_error *error);
void input_close(struct input *input);

/* All of `count` bytes, or false. A range outside the input means that it is damaged. */
bool input_read(struct input *input, int64_t offset, void *bytes, int64_t count);
bool input_starts_with(struct input *input, const void *bytes, int count);

static inline bool input_is_sound(const struct input *input)
{
    return input->status == QUENCH_OK;
}

/* Each records a failure, unless there is one already. The message follows the input's name. */
void input_refuse(struct input *input, const char *format, ...) PRINTF_LIKE(2, 3);
void input_damaged(struct input *input, const char *cause);
void input_lacks_memory(struct input *input);

#endif
