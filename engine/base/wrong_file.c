#include "engine/base/wrong_file.h"

#include "engine/base/numbers.h"
#include "engine/base/string.h"

static const struct {
    const char *start, *what;
} strangers[] = {
    {"version https://git-lfs", "a Git LFS pointer: run `git lfs pull`"},
    {"<", "a web page: download the file itself"},
    {"\x1f\x8b", "compressed: unpack it"},
    {"PK\x03\x04", "a zip archive: unpack it"},
};

enum quench_status stranger_refuse(const char *path, const char *start, struct quench_error *error)
{
    for (int i = 0; i < COUNT_OF(strangers); i++)
        if (string_starts_with(start, strangers[i].start))
            return FAIL_INPUT(error, "%s is %s", path, strangers[i].what);
    return QUENCH_OK;
}
