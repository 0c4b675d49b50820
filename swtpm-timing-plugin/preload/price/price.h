#pragma once

#include <stdint.h>

#include "meter/work.h"
#include "price/settings.h"

/* swtpm_timing/pricing mirrors this structure. */
struct charge {
    int64_t ns;
    int64_t assumed_ns;  /* the part of `ns` that rests on assumed figures */
    int64_t mean_ns;     /* what it would be with no draw */
    int64_t inflated_ns; /* how much of it may be the measuring host's */
    double mj;
    enum basis basis;
};

/* Settings, and how far their seeded sequences have run. */
struct pricer;

/* Returns NULL, and the number of the bad line, for damaged settings. */
struct pricer *pricer_new(const char *compiled, size_t *bad_line);
void pricer_free(struct pricer *pricer);
const struct settings *pricer_settings(const struct pricer *pricer);

/* Prices the next command. The result depends only on the settings and on the work so far. */
struct charge pricer_charge(struct pricer *pricer, const struct work *work);
