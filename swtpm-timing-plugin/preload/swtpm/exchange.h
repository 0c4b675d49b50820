/* One call of TPMLIB_Process: the request, and the buffer in which swtpm expects the response. */
#pragma once

#include <libtpms/tpm_types.h>
#include <stdbool.h>
#include <stdint.h>

#include "meter/wire.h"

struct exchange {
    struct bytes request;
    unsigned char **buffer; /* swtpm keeps it from one command to the next */
    uint32_t *size;
    uint32_t *capacity;
    TPM_RESULT result;
    bool is_substituted;
};

/* Whether swtpm itself has sent the command, and a chip would never get it. */
bool exchange_is_swtpms_own(const struct exchange *exchange);

TPM_RESULT exchange_run_in_libtpms(struct exchange *exchange);

/*
 * Sends libtpms a TPM 2.0 command of our own, whose parameters are 32-bit words. Returns what
 * follows the header, until the next call; or no data if the command failed.
 */
struct bytes exchange_ask(uint32_t code, size_t count, const uint32_t *words);

/* Answers in libtpms's place. */
void exchange_substitute(struct exchange *exchange, struct bytes response);

struct bytes exchange_response(const struct exchange *exchange);
