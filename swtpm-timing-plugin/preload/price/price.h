#pragma once

#include <stdint.h>

#include "meter/work.h"
#include "price/settings.h"

/* swtpm_timing/pricing.py mirrors this structure. */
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

/* What need not be worked out again when the same work comes again. */
struct plan {
    const struct work *work;
    const struct rule *rule;
    bool is_rules_own;      /* the rule is of this very command and variant */
    uint64_t rule_sequence; /* of its draws */
    int op_count;
    uint8_t ops[OP_COUNT]; /* those that the work has, and those whose pool fills meanwhile */
};

/* `pricer_charge` in two steps. */
void pricer_plan(const struct pricer *pricer, const struct work *work, struct plan *plan);
struct charge pricer_charge_planned(struct pricer *pricer, const struct plan *plan,
                                    int64_t idle_ns);
