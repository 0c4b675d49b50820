/* The PCR or the key that a command is about. A trace numbers keys, and holds nothing of them. */
#pragma once

#include "persona/needs.h"

#define NO_PCR UINT32_MAX

struct subject {
    uint32_t pcr;
    uint32_t key;        /* counts from 1, in the order in which keys were first seen; or 0 */
    const char *key_use; /* as docs/formats.md lists them */
};

/* `needs` is NULL on a TPM 1.2. It may ask libtpms, so call it while the meter is not running. */
struct subject subject_of(struct bytes request, struct bytes response, const struct needs *needs);
