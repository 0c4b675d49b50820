/* Builds compiled settings for the tests and the fuzzer. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "meter/work.h"

#define SAMPLED "either 0 1 delay sampled 0"

/* Returns settings with these lines, in which every op that they leave out is free. */
static inline char *compiled_with(const char *options, const char *lines)
{
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);

    (void)fprintf(stream, "swtpm-timing-table 1\noptions %s 0 0 \"profile\":\"test\"\n%s", options,
                  lines);
    for (int op = 0; op < OP_COUNT; op++) {
        char start[NAME_SIZE];

        (void)snprintf(start, sizeof start, "cost %s ", op_names[op]);
        if (!strstr(lines, start))
            (void)fprintf(stream, "%sderived 0 0 1 0 0\n", start);
    }
    (void)fputs("end\n", stream);
    (void)fclose(stream);
    return text;
}
