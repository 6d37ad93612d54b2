#include "engine/base/wrong_file.h"

#include "engine/base/numbers.h"
#include "engine/base/string.h"

static const struct {
    const char *start, *what;
} wrong_files[] = {
    {"version https://git-lfs", "a Git LFS pointer: run `git lfs pull`"},
    {"<", "a web page: download the file itself"},
    {"\x1f\x8b", "compressed: unpack it"},
    {"PK\x03\x04", "a zip archive: unpack it"},
};

enum quench_status wrong_file_refuse(const char *path, const char *start,
                                     struct quench_error *error)
{
    for (int i = 0; i < COUNT_OF(wrong_files); i++)
        if (string_starts_with(start, wrong_files[i].start))
            return FAIL_INPUT(error, "%s is %s", path, wrong_files[i].what);
    return QUENCH_OK;
}
