/*
 * A profile and its options, as swtpm_timing/launch/compiler.py writes them. Python has already
 * checked the costs and filled in those that the profile lacks. This side only refuses text that is
 * damaged or of another version.
 *
 * The lines lie between `swtpm-timing-table 1` and `end`. A spread is a count, and then pairs of a
 * probability and a ratio to the mean. `unfit` marks an op that exceeds the chip's RAM.
 *
 * - options TPM_VERSION SEED SCALE MODE VARIANCE HAS_ENERGY BUS_NS TRACE_BYTES JSON_FOR_THE_HEADER
 * - cost OP BASIS MS MJ PARTS POOL_PRIMES SPREAD
 * - rule COMMAND VARIANT BASIS ADD_MS ADD_MJ IN_BYTE_MS IN_BYTE_MJ WORK_MS SPREAD
 * - unfit OP
 * - inflated MS
 * - fault COMMAND STALL_NS ANSWER CODE_1_2 CODE_2_0 NTH PROBABILITY PCRS FOR_NS UNTIL_RESET
 * - timeout COMMAND NS
 * - list KIND only|lacks COUNT NUMBER...
 * - identity|limit PROPERTY VALUE
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "meter/work.h"
#include "persona/persona.h"

#define SETTINGS_REVISION 2 /* rises with each release that changes the lines or the ops */
#define SETTINGS_MAX_BYTES (4 << 20)
#define MAX_HEADER_BYTES 3072
#define MAX_FAULTS 16
#define MAX_TIMEOUTS 32

enum basis { BASIS_MEASURED, BASIS_DERIVED, BASIS_ASSUMED, BASIS_COUNT };
enum variance { VARIANCE_SAMPLED, VARIANCE_MEAN, VARIANCE_WORST, VARIANCE_COUNT };
enum tpm_version { TPM_EITHER, TPM_1_2, TPM_2_0, TPM_VERSION_COUNT };
extern const char *const basis_names[BASIS_COUNT];
extern const char *const tpm_version_names[TPM_VERSION_COUNT];

/* A quantile function, straight between its points. With no points, nothing varies. */
struct spread {
    size_t count;
    struct point {
        double probability;
        double ratio; /* to the mean */
    } * points;
};

struct amount {
    double ms;
    double mj;
};

/* What one op costs. */
struct cost {
    enum basis basis;
    struct amount mean;
    unsigned parts;       /* each is drawn by itself: the two primes of an RSA key */
    unsigned pool_primes; /* how many parts the chip can do ahead while it is idle */
    struct spread spread; /* of one part */
    bool exceeds_ram;     /* an extension's command that needs this op fails */
};

/* The correction to a command whose whole time is known. */
struct rule {
    const char *command;
    const char *variant;
    enum basis basis;
    struct amount correction;
    struct amount per_in_byte;
    double work_ms; /* the price of the work that was measured, without the correction */
    struct spread spread;
};

struct answer {
    const char *name;
    uint32_t codes[2]; /* of a TPM 1.2 and of a TPM 2.0; 0 if the command is to run */
};

struct fault {
    const char *command; /* "*" for any */
    int64_t stall_ns;
    struct answer answer;
    uint64_t nth; /* 0 for every time */
    double probability;
    uint32_t pcrs;  /* a bit for each PCR to extend */
    int64_t for_ns; /* 0 if it has no end */
    bool until_reset;
};

struct settings {
    char *text;         /* every string here points into it */
    const char *header; /* JSON members that name the profile and the options */
    enum tpm_version tpm_version;
    uint64_t seed;
    double scale;
    bool delay;
    enum variance variance;
    bool has_energy;
    double inflated_ms; /* so much of each measured time may be the measuring host's */
    struct cost costs[OP_COUNT];
    size_t rule_count;
    struct rule *rules;
    int64_t bus_ns; /* taken off each wait */
    uint64_t trace_limit;
    size_t fault_count;
    struct fault faults[MAX_FAULTS];
    size_t timeout_count;
    struct timeout {
        const char *command; /* "*" for any; the first that fits counts */
        int64_t ns;
    } timeouts[MAX_TIMEOUTS];
    struct persona persona;
};

/* Returns NULL, and the number of the bad line, unless the text is whole. */
struct settings *settings_parse(const char *text, size_t *bad_line);
void settings_free(struct settings *settings);

bool settings_fit(const struct settings *settings, enum tpm_version tpm_version);
