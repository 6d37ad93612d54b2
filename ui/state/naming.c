/*
 * A glob with one star is tried first. Failing that, names are seen as HEAD first MIDDLE second
 * TAIL, where the two numbers are usually the layer and the expert, and each set of numbers becomes
 * ranges in braces. Globs that differ only after the first number are joined.
 */
#include "ui/state/naming.h"

#include <ctype.h>

enum { MOST_DIGITS = 4, NUMBER_LIMIT = 10000, ABSENT = QUENCH_MEMBER_EITHER };

/* Names that differ only in their numbers. */
struct template
{
    char *parts[3]; /* empty after the last number */
    int numbers;    /* 0 to 2 */
    int sizes[2];   /* each number is below its size */
    int newest;     /* the head of a chain through `member.older` */
};

struct member {
    int numbers[2];
    int older;
};

struct naming {
    const char **names;
    struct member *members;
    struct template *templates;
    int count, template_count;
};

/* ---- Templates ---- */

/* The next whole component that is a plain number, and its length. */
static const char *find_number(const char *text, int *length)
{
    for (const char *at = text; (at = strchr(at, '.'));) {
        at++;
        for (*length = 0; isdigit((unsigned char)at[*length]);)
            ++*length;
        bool plain = *length == 1 || (*length > 1 && *length <= MOST_DIGITS && *at != '0');
        if (plain && at[*length] == '.')
            return at;
    }
    return NULL;
}

static struct template *template_for(struct naming *naming, int numbers, const char *const *starts,
                                     const size_t *lengths)
{
    for (int i = naming->template_count - 1; i >= 0; i--) {
        struct template *template = &naming->templates[i];
        bool same = template->numbers == numbers;
        for (int part = numbers; same && part >= 0; part--)
            same = strncmp(template->parts[part], starts[part], lengths[part]) == 0 &&
                   !template->parts[part][lengths[part]];
        if (same)
            return template;
    }
    naming->templates =
        must(reallocarray(naming->templates, naming->template_count + 1, sizeof(struct template)));
    struct template *template = &naming->templates[naming->template_count++];
    *template = (struct template){.numbers = numbers, .newest = -1};
    for (int part = 0; part < 3; part++)
        template->parts[part] = must(strndup(starts[part], lengths[part]));
    return template;
}

static void add_name(struct naming *naming, int index)
{
    struct member *member = &naming->members[index];
    const char *starts[3] = {naming->names[index], "", ""}, *number;
    size_t lengths[3] = {0};
    int numbers = 0, digits;
    for (; numbers < 2 && (number = find_number(starts[numbers], &digits)); numbers++) {
        member->numbers[numbers] = (int)strtol(number, NULL, 10);
        lengths[numbers] = number - starts[numbers];
        starts[numbers + 1] = number + digits;
    }
    lengths[numbers] = strlen(starts[numbers]);
    struct template *template = template_for(naming, numbers, starts, lengths);
    for (int i = 0; i < 2; i++)
        template->sizes[i] = larger(template->sizes[i], member->numbers[i] + 1);
    member->older = template->newest;
    template->newest = index;
}

struct naming *naming_new(const char **names, int count)
{
    struct naming *naming = ALLOCATE(struct naming, 1);
    *naming = (struct naming){names, ALLOCATE(struct member, count), .count = count};
    for (int i = 0; i < count; i++)
        add_name(naming, i);
    return naming;
}

void naming_free(struct naming *naming)
{
    if (!naming)
        return;
    for (int i = 0; i < naming->template_count; i++)
        for (int part = 0; part < 3; part++)
            free(naming->templates[i].parts[part]);
    free(naming->templates);
    free(naming->members);
    free(naming->names);
    free(naming);
}

/* ---- Globs ---- */

struct glob {
    const char *name;  /* one that it matches */
    size_t head, tail; /* how much of that name stands before and after the star */
};

static bool glob_is_exact(const struct naming *naming, const uint8_t *memberships, struct glob glob)
{
    const char *tail = strchr(glob.name, '\0') - glob.tail;
    for (int i = 0; i < naming->count; i++) {
        const char *name = naming->names[i];
        if (memberships[i] != QUENCH_MEMBER_OUT || strncmp(name, glob.name, glob.head) != 0)
            continue;
        size_t length = strlen(name);
        if (length >= glob.head + glob.tail && strcmp(name + length - glob.tail, tail) == 0)
            return false;
    }
    return true;
}

/* The whole components that all wanted names start and end with. Returns how many are wanted. */
static int shared_ends(const struct naming *naming, const uint8_t *memberships, struct glob *glob)
{
    int wanted = 0;
    size_t first_length = 0, shortest = SIZE_MAX;
    for (int i = 0; i < naming->count; i++) {
        if (memberships[i] != QUENCH_MEMBER_IN)
            continue;
        const char *name = naming->names[i];
        size_t length = strlen(name);
        if (!wanted++)
            *glob = (struct glob){name, length, first_length = length};
        shortest = length < shortest ? length : shortest;
        while (strncmp(name, glob->name, glob->head) != 0)
            glob->head--;
        while (glob->tail > length ||
               strcmp(name + length - glob->tail, glob->name + first_length - glob->tail) != 0)
            glob->tail--;
    }
    while (glob->head && glob->name[glob->head - 1] != '.')
        glob->head--;
    while (glob->tail &&
           (glob->name[first_length - glob->tail] != '.' || glob->head + glob->tail > shortest))
        glob->tail--;
    return wanted;
}

static bool is_literal(const char *name)
{
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && !strchr("._-", *name))
            return false;
    return true;
}

static char *find_glob(const struct naming *naming, const uint8_t *memberships)
{
    struct glob both = {0};
    int wanted = shared_ends(naming, memberships, &both);
    if (!wanted || !is_literal(both.name))
        return NULL;
    if (wanted == 1)
        return must_format("%s", both.name);
    struct glob tries[] = {{both.name, 0, both.tail}, {both.name, both.head, 0}, both};
    for (int i = 0; i < LENGTH(tries); i++)
        if (glob_is_exact(naming, memberships, tries[i]))
            return must_format("%.*s*%s", (int)tries[i].head, both.name,
                               strchr(both.name, '\0') - tries[i].tail);
    return NULL;
}

/* ---- Globs with ranges ---- */

static char *escaped(const char *text)
{
    return must(quench_glob_literal(text, strlen(text)));
}

/* "{a,b}", or "a" alone, without the first `skip` bytes of each. */
static char *alternatives(const struct text_list *list, size_t skip)
{
    char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));
    for (int i = 0; i < list->count; i++)
        fprintf(out, "%s%s", i ? "," : list->count > 1 ? "{" : "", list->items[i] + skip);
    fputs(list->count > 1 ? "}" : "", out);
    fclose(out);
    return must(text);
}

/* For the numbers that are QUENCH_MEMBER_IN; NULL if there is none. */
static char *number_pattern(const uint8_t *memberships, int size)
{
    return memchr(memberships, QUENCH_MEMBER_IN, size)
               ? must(quench_glob_numbers(memberships, size))
               : NULL;
}

/* One glob: its start, up to and with the first number, and its possible endings. */
struct branch {
    char *start;
    struct text_list endings;
};

struct branches {
    struct branch *items;
    int count;
};

static void add_ending(struct branches *branches, char *start, char *ending)
{
    int i = 0;
    while (i < branches->count && strcmp(branches->items[i].start, start) != 0)
        i++;
    if (i == branches->count) {
        branches->items = must(reallocarray(branches->items, i + 1, sizeof(struct branch)));
        branches->items[branches->count++] = (struct branch){.start = start};
    } else {
        free(start);
    }
    text_list_add(&branches->items[i].endings, ending);
}

static void add_branch(struct branches *branches, const struct template *template,
                       const char *first, const char *second)
{
    char *head = escaped(template->parts[0]), *middle = escaped(template->parts[1]);
    char *tail = escaped(template->parts[2]);
    if (template->numbers)
        add_ending(branches, must_format("%s%s", head, first),
                   must_format("%s%s%s", middle, template->numbers > 1 ? second : "", tail));
    else
        add_ending(branches, must_format("%s", ""), must_format("%s", head));
    free(head);
    free(middle);
    free(tail);
}

/* First numbers that want the same second numbers share a branch. */
static void add_template(struct branches *branches, const struct naming *naming,
                         const struct template *template, const uint8_t *memberships)
{
    int firsts = template->sizes[0], seconds = template->sizes[1];
    uint8_t *table = memset(ALLOCATE(uint8_t, firsts * seconds), ABSENT, firsts * seconds);
    for (int i = template->newest; i >= 0; i = naming->members[i].older)
        table[naming->members[i].numbers[0] * seconds + naming->members[i].numbers[1]] =
            memberships[i];
    char **patterns = ALLOCATE(char *, firsts);
    for (int first = 0; first < firsts; first++)
        patterns[first] = number_pattern(table + first * seconds, seconds);
    uint8_t *alike = ALLOCATE(uint8_t, firsts);
    for (int first = 0; first < firsts; first++) {
        if (!patterns[first])
            continue;
        char *second = patterns[first];
        for (int other = 0; other < firsts; other++) {
            bool same = patterns[other] && strcmp(patterns[other], second) == 0;
            bool harmless = !memchr(table + other * seconds, QUENCH_MEMBER_OUT, seconds);
            alike[other] = same ? QUENCH_MEMBER_IN : harmless ? ABSENT : QUENCH_MEMBER_OUT;
            if (same && other != first)
                text_replace(&patterns[other], NULL);
        }
        char *numbers = number_pattern(alike, firsts);
        add_branch(branches, template, numbers, second);
        free(numbers);
        text_replace(&patterns[first], NULL);
    }
    free(alike);
    free(patterns);
    free(table);
}

/* How much all endings share, up to a dot. */
static size_t shared_start(const struct text_list *endings)
{
    const char *first = endings->items[0];
    size_t shared = 0;
    for (const char *dot = first; (dot = strchr(dot, '.')); dot++) {
        size_t length = dot + 1 - first;
        for (int i = 1; i < endings->count; i++)
            if (strncmp(endings->items[i], first, length) != 0)
                return shared;
        shared = length;
    }
    return shared;
}

/* A glob that ends at the first number, if that alone decides: whole layers. */
static char *find_whole_numbers(const struct naming *naming, const uint8_t *memberships)
{
    uint8_t numbers[NUMBER_LIMIT];
    memset(numbers, ABSENT, sizeof numbers);
    const char *head = NULL;
    for (int i = 0; i < naming->template_count; i++) {
        const struct template *template = &naming->templates[i];
        for (int m = template->newest; m >= 0; m = naming->members[m].older) {
            if (memberships[m] != QUENCH_MEMBER_IN)
                continue;
            if (!template->numbers || (head && strcmp(head, template->parts[0]) != 0))
                return NULL;
            head = template->parts[0];
            numbers[naming->members[m].numbers[0]] = QUENCH_MEMBER_IN;
        }
    }
    for (int i = 0; head && i < naming->template_count; i++) {
        const struct template *template = &naming->templates[i];
        bool same_head = strcmp(head, template->parts[0]) == 0;
        for (int m = template->newest; same_head && m >= 0; m = naming->members[m].older) {
            uint8_t *number = &numbers[naming->members[m].numbers[0]];
            if (memberships[m] == QUENCH_MEMBER_OUT && *number == QUENCH_MEMBER_IN)
                return NULL;
            *number = memberships[m] == QUENCH_MEMBER_OUT ? QUENCH_MEMBER_OUT : *number;
        }
    }
    if (!head)
        return NULL;
    char *start = escaped(head), *set = number_pattern(numbers, NUMBER_LIMIT);
    char *pattern = must_format("%s%s.*", start, set);
    free(start);
    free(set);
    return pattern;
}

struct text_list naming_patterns(const struct naming *naming, const uint8_t *memberships)
{
    struct text_list patterns = {0};
    char *simple = find_glob(naming, memberships);
    if (simple || (simple = find_whole_numbers(naming, memberships))) {
        text_list_add(&patterns, simple);
        return patterns;
    }
    struct branches branches = {0};
    for (int i = 0; i < naming->template_count; i++)
        add_template(&branches, naming, &naming->templates[i], memberships);
    for (int i = 0; i < branches.count; i++) {
        struct branch *branch = &branches.items[i];
        size_t shared = shared_start(&branch->endings);
        char *rest = alternatives(&branch->endings, shared);
        text_list_add(&patterns, must_format("%s%.*s%s", branch->start, (int)shared,
                                             branch->endings.items[0], rest));
        free(rest);
        free(branch->start);
        text_list_free(&branch->endings);
    }
    free(branches.items);
    return patterns;
}
