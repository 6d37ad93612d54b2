#include "ui/words.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "engine/quench.h"

struct words words_of(const char *format, ...)
{
    struct words words;
    va_list values;
    va_start(values, format);
    vsnprintf(words.text, sizeof words.text, format, values);
    va_end(values);
    return words;
}

struct words words_count(int64_t count)
{
    if (count < 1000)
        return words_of("%" PRId64, count);
    const char *unit = "KMBT";
    double value = (double)count / 1000;
    for (; value >= 999.5 && unit[1]; unit++)
        value /= 1000;
    return words_of("%.*f %c", (value < 99.95) + (value < 9.995), value, *unit);
}

struct words words_exact(int64_t count)
{
    return count < 1000 ? words_of("%" PRId64, count)
                        : words_of("%s,%03d", words_exact(count / 1000).text, (int)(count % 1000));
}

struct words words_plural(int64_t count, const char *one)
{
    return words_of("%" PRId64 " %s%s", count, one, count == 1 ? "" : "s");
}

struct words words_duration(double seconds)
{
    if (!(seconds >= 0 && seconds < 1e12))
        return words_of("-");
    if (seconds < 9.95)
        return words_of("%.1fs", seconds);
    long whole = lround(seconds);
    if (whole < 60)
        return words_of("%lds", whole);
    if (whole < 3600)
        return words_of("%ldm %02lds", whole / 60, whole % 60);
    if (whole < 48 * 3600L)
        return words_of("%ldh %02ldm", whole / 3600, whole / 60 % 60);
    return words_of("%ldd %02ldh", whole / 86400, whole / 3600 % 24);
}

struct words words_figure(double value)
{
    double size = fabs(value);
    if (isnan(value))
        return words_of("–");
    if (size == 0)
        return words_of("0");
    if (size < 1e-3 || size >= 1e6)
        return words_of("%.1e", value);
    return words_of("%.*f", (int)fmax(0, 2 - floor(log10(size))), value);
}

struct words words_size(double bytes)
{
    return words_of("%s", quench_format_size((int64_t)bytes).text);
}

struct words words_size_change(int64_t bytes)
{
    return words_of("%c%s", bytes < 0 ? '-' : '+', quench_format_size(llabs(bytes)).text);
}

struct words words_recipe(const char *method, const char *scheme, const char *format)
{
    if (strcmp(format, "imatrix") == 0)
        return words_of("importance matrix");
    bool floats = !strcmp(scheme, "BF16") || !strcmp(scheme, "F16") || !strcmp(scheme, "F32");
    return floats ? words_of("%s", scheme) : words_of("%s %s", method, scheme);
}

const char *words_run_status(const struct quench_run *run)
{
    bool paused = run->status == QUENCH_RUN_INTERRUPTED &&
                  (strstr(run->message, "paused") || strstr(run->message, "stopped while"));
    return paused ? "paused" : quench_run_status_name(run->status);
}

struct words words_escaped(const char *text)
{
    struct words words = {""};
    const char *start = text + strlen(text);
    for (size_t length = 0; start > text && length + 2 < sizeof words.text; start--)
        length += strchr("\n\t\r", start[-1]) ? 2 : 1;
    for (char *out = words.text; *start; start++) {
        if (strchr("\n\t\r", *start))
            *out++ = '\\';
        *out++ = (char)(*start == '\n'   ? 'n'
                        : *start == '\t' ? 't'
                        : *start == '\r' ? 'r'
                                         : *start);
    }
    return words;
}

struct words words_pairing(const struct quench_evaluation *first,
                           const struct quench_evaluation *other)
{
    struct quench_pairing pairing = quench_evaluation_pair(first, other);
    if (isnan(pairing.margin))
        return words_of("-");
    if (!pairing.beyond_noise)
        return words_of("within noise");
    double ratio = other->kl_mean / first->kl_mean;
    const char *verdict = ratio > 1 ? "worse" : "better";
    if (!(ratio > 1e-3 && ratio < 1e3))
        return words_of("%s", verdict);
    return ratio > 2 || ratio < 0.5 ? words_of("%.1fx %s", fmax(ratio, 1 / ratio), verdict)
                                    : words_of("%.1f%% %s", 100 * fabs(ratio - 1), verdict);
}
