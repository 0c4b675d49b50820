#pragma once

#include <stdint.h>

#include "price/settings.h"

struct totals {
    uint64_t commands;
    uint64_t late;
    uint64_t faults;
    uint64_t lost; /* lines that the trace lacks */
    double charged_ms;
};

/* Call before swtpm drops its privileges. */
void status_open(void);

void status_write(const struct settings *settings, const struct totals *totals);
