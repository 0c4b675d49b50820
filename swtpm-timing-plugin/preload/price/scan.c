/*
 * Groups the lines of a trace that differ only in a few numbers, and gives those as columns. Python
 * then decodes and checks one line of each group (swtpm_timing/traces/batches.py). So this need not
 * know JSON: it gives up on whatever is unusual, and Python then decodes every line.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common/export.h"

#define MAX_LINE_SIZE 4096
#define MAX_WHOLE_DIGITS 12 /* below the limit of every such number */
#define MAX_EXACT_DIGITS 15

/* The first five are the columns. */
static const char *const keys[] = {
    "\"charged_ms\":", "\"assumed_ms\":", "\"charged_mj\":", "\"delivered_ms\":",
    "\"idle_ms\":",    "\"time\":",       "\"seq\":",
};
enum { COLUMN_COUNT = 5, SEQ = 6, KEY_COUNT };

/* A line without those numbers. */
struct outline {
    const char *text;
    size_t size;
    uint32_t group;
};

static bool is_digit(char character)
{
    return character >= '0' && character <= '9';
}

/* Returns the end of a plain decimal, or NULL. Both parts of the quotient are exact. */
static const char *read_number(const char *at, int key, double *value)
{
    const char *start = at;
    uint64_t digits = 0;
    double scale = 1;

    for (; is_digit(*at); at++)
        digits = digits * 10 + (uint64_t)(*at - '0');
    if (at == start || at - start > MAX_WHOLE_DIGITS || (*start == '0' && at - start > 1))
        return NULL;
    if (*at == '.' && key != SEQ && is_digit(at[1])) {
        for (at++; is_digit(*at); at++) {
            digits = digits * 10 + (uint64_t)(*at - '0');
            scale *= 10;
        }
    }
    *value = (double)digits / scale;
    bool is_exact = key >= COLUMN_COUNT || at - start <= MAX_EXACT_DIGITS + 1;
    return is_exact && (*at == ',' || *at == '}') ? at : NULL;
}

static int key_at(const char *start, size_t size)
{
    for (int key = 0; key < KEY_COUNT; key++) {
        if (strlen(keys[key]) == size && memcmp(keys[key], start, size) == 0)
            return key;
    }
    return -1;
}

/* Copies a line without its numbers, and returns the end of the copy; or NULL. */
static char *take_apart(const char *at, const char *end, char *copy, double values[KEY_COUNT])
{
    const char *string = NULL;
    int depth = 0;

    while (at < end) {
        char character = *copy++ = *at++;

        if (character == '"' && !string) {
            string = at - 1;
        } else if (character == '"') {
            int key = depth == 1 ? key_at(string, (size_t)(at + 1 - string)) : -1;

            string = NULL;
            if (key >= 0) {
                *copy++ = ':';
                at = read_number(at + 1, key, &values[key]);
            }
            if (!at)
                return NULL;
        } else if (character == '\\' || character == ' ' || character == '\t') {
            return NULL; /* Either could hide a key. */
        } else if (!string) {
            depth += (character == '{') - (character == '}');
        }
    }
    return copy;
}

static struct outline *slot_for(struct outline *slots, size_t count, const char *text, size_t size)
{
    uint64_t hash = size;

    for (size_t i = 0; i < size; i += sizeof hash) {
        uint64_t word = 0;

        memcpy(&word, text + i, size - i < sizeof word ? size - i : sizeof word);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        struct outline *slot = &slots[hash % count];

        if (!slot->text || (slot->size == size && memcmp(slot->text, text, size) == 0))
            return slot;
    }
}

/*
 * `text` has `count` lines, each with its newline. Fills in each line's group, and where each
 * group's first line begins. `columns` has room for five of `count` numbers. Returns the number of
 * groups, or 0 if it gives up.
 */
EXPORT uint32_t swtpm_timing_scan(const char *text, size_t size, size_t count, uint32_t *group_of,
                                  uint32_t *examples, double *columns)
{
    struct outline *slots = calloc(2 * count, sizeof *slots);
    char *outlines = malloc(size);
    char *next = outlines;
    const char *line = text;
    uint32_t groups = 0;
    size_t done = 0;

    for (; slots && outlines && done < count; done++) {
        const char *end = memchr(line, '\n', size - (size_t)(line - text));
        double values[KEY_COUNT] = {0};
        char *copied =
            end && end - line < MAX_LINE_SIZE ? take_apart(line, end, next, values) : NULL;

        if (!copied)
            break;
        struct outline *slot = slot_for(slots, 2 * count, next, (size_t)(copied - next));
        if (!slot->text) {
            examples[groups] = (uint32_t)(line - text);
            *slot = (struct outline){next, (size_t)(copied - next), groups++};
            next = copied;
        }
        group_of[done] = slot->group;
        for (size_t column = 0; column < COLUMN_COUNT; column++)
            columns[column * count + done] = values[column];
        line = end + 1;
    }
    free(slots);
    free(outlines);
    return done == count ? groups : 0;
}
