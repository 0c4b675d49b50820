/* What a chip has, and what it says of itself. A persona only takes away or renames. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "meter/work.h"

#define MAX_LISTED 512
#define MAX_PROPERTIES 64
#define KEY_SIZE(algorithm, bits) ((algorithm) << 16 | (bits))

/* What a command can need. A limit goes by its TPM_PT, and every other kind by its own number. */
enum kind {
    KIND_COMMAND,
    KIND_ALGORITHM,
    KIND_CURVE,
    KIND_KEY_SIZE,
    KIND_PCR_BANK,
    KIND_LIMIT,
    KIND_COUNT
};

extern const char *const kind_names[KIND_COUNT];

/* What a persona says of a chip beyond its TPM_PTs, numbered as if it were among them. */
enum {
    ROOM_PERSISTENT_KEYS = 0x10000,
    ROOM_COUNTERS,
    ROOM_NV_BYTES,
    QUIRK_LONGEST_PSS_SALT,
    QUIRK_PROPERTIES_RUN_ON,
    QUIRK_LONG_NV_READ_RC,
};

/* All zero, it takes nothing away. */
struct persona {
    bool is_on;
    struct list {
        bool only; /* the chip has only what is listed; otherwise it lacks what is listed */
        size_t count;
        uint32_t ids[MAX_LISTED];
    } lists[KIND_COUNT]; /* that of the limits has the TPM_PTs that the chip does not list */
    size_t property_count;
    struct property {
        uint32_t id;
        uint32_t value;
        bool is_limit; /* it holds only where it is below libtpms's */
    } properties[MAX_PROPERTIES];
};

bool persona_allows(const struct persona *persona, enum kind kind, uint32_t id);

/* Returns what to report of a property, where libtpms reports `stock`. */
uint32_t persona_property(const struct persona *persona, uint32_t id, uint32_t stock);

/* Returns UINT32_MAX if the persona has no such limit. */
uint32_t persona_limit(const struct persona *persona, uint32_t id);

/* The name in profiles and traces. A number that has none is spelt in hex. */
void ability_name(enum kind kind, uint32_t id, char name[NAME_SIZE]);
