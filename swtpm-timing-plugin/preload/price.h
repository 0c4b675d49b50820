#pragma once

#include <stdint.h>

#include "table.h"
#include "work.h"

/* swtpm_timing/pricing.py mirrors this structure. */
struct charge {
    int64_t ns;
    int64_t assumed_ns; /* the part of `ns` that rests on assumed figures */
    double mj;
    enum basis basis;
};

/* A table, and how far its seeded sequences have run. */
struct pricer;

/* Returns NULL, and the number of the line at fault, for a damaged table. */
struct pricer *pricer_new(const char *table_text, size_t *bad_line);
void pricer_free(struct pricer *pricer);
const struct table *pricer_table(const struct pricer *pricer);

/* Prices the next command. The result depends only on the table and on the work so far. */
struct charge pricer_charge(struct pricer *pricer, const struct work *work);
