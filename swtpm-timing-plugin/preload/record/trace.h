#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "admit/fault.h"
#include "meter/work.h"
#include "persona/needs.h"
#include "price/price.h"
#include "record/subject.h"

/* One command, as it is known before the wait. */
struct entry {
    uint64_t seq;
    int64_t arrival_ns;
    const struct work *work;
    struct charge charge;
    struct injection injection;
    const struct needs *needs; /* NULL on a TPM 1.2 */
    const struct need *unmet;  /* for which the persona refused the command, or NULL */
    struct subject subject;
    bool new_settings;
};

struct delivery {
    int64_t ns; /* from the command's arrival to the release of its reply */
    bool late;
    const char *interrupted; /* why the wait ended early, or NULL */
};

/* Call before swtpm drops its privileges. */
void trace_open(void);

void trace_describe(const struct settings *settings, enum tpm_version tpm_version,
                    uint32_t libtpms_version);

/*
 * Replaces an earlier trace with the header. Call it once swtpm serves, so that a swtpm that fails
 * to start destroys nothing. Later calls do nothing.
 */
void trace_begin(void);

/* A line is prepared before the wait, so that little is left to do between deadline and reply. */
void trace_prepare(const struct settings *settings, const struct entry *entry);

/* Returns false if there is a trace and it lacks this line. */
bool trace_finish(const struct settings *settings, const struct entry *entry,
                  const struct delivery *delivery);

/* Returns why the trace has ended, "limit" or "error"; or NULL while it goes on. */
const char *trace_end_cause(void);
