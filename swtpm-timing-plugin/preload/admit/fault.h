#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "meter/wire.h"
#include "price/settings.h"

/* What the faults do to one command. */
struct injection {
    int64_t stall_ns;
    enum answer answer;
};

/* How many commands each of the faults has been considered for. */
struct fault_counts {
    uint64_t seen[MAX_FAULTS];
};

/* Of the faults that strike this command, the stalls add up and the first answer counts. */
struct injection fault_inject(const struct settings *settings, struct fault_counts *counts,
                              bool tpm2, struct bytes request);

/* Returns no data for ANSWER_NONE. */
struct bytes fault_response(enum answer answer, bool tpm2);
