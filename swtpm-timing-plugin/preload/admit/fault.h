#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "meter/wire.h"
#include "price/settings.h"

/* What the faults do to one command. */
struct injection {
    int64_t stall_ns;
    const struct answer *answer; /* NULL if the command is to run */
    uint32_t pcrs;               /* a bit for each PCR to extend first */
};

/* How many commands each of the faults has been considered for, and when it began. */
struct fault_counts {
    uint64_t seen[MAX_FAULTS];
    int64_t began_ns[MAX_FAULTS];
    const struct answer *until_reset; /* given to every command, or NULL */
};

/* Of the faults that strike this command, the stalls add up and the first answer counts. */
struct injection fault_inject(const struct settings *settings, struct fault_counts *counts,
                              bool tpm2, struct bytes request, int64_t now_ns);

/* Extends PCRs as another program would, at no charge. Call it while the meter is not running. */
void fault_extend(uint32_t pcrs, bool tpm2);

/* The name in the trace; NULL if no fault has struck. */
const char *fault_name(struct injection injection);
