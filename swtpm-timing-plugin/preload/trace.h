/* The two things that the plugin writes: a line for each command, and its running totals. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "price.h"
#include "work.h"

struct delivery {
    int64_t ns; /* from the command's arrival to the release of its reply */
    bool late;
    const char *interrupted; /* why the wait ended early, or NULL */
};

/* Either path may be NULL. Call before swtpm drops its privileges. */
void trace_open(const struct table *prices, const char *trace_path, const char *status_path);

void trace_start(enum tpm_version tpm_version, uint32_t libtpms_version);

/* A line is prepared before the wait, so that little is left to do between deadline and reply. */
void trace_prepare(const struct work *work, const struct charge *charge, int64_t arrival_ns);
void trace_finish(const struct delivery *delivery);
