#include "swtpm/exchange.h"

#include <libtpms/tpm_error.h>
#include <libtpms/tpm_library.h>
#include <stdlib.h>
#include <string.h>

#include "common/tpm2.h"
#include "swtpm/intercept.h"

#define MAX_WORDS 3
#define CALLERS_FRAME_SIZE (64 << 10)

/*
 * swtpm 0.10 sends a TPM2_Shutdown of its own before it resets or ends a TPM, and QEMU would
 * freeze while that was held. swtpm builds it on the stack, where a client's command never is.
 */
bool exchange_is_swtpms_own(const struct exchange *exchange)
{
    uintptr_t height = (uintptr_t)exchange->request.data - (uintptr_t)__builtin_frame_address(0);

    return height < CALLERS_FRAME_SIZE && wire_code(exchange->request) == TPM2_CC_SHUTDOWN;
}

TPM_RESULT exchange_run_in_libtpms(struct exchange *exchange)
{
    exchange->result = REAL(TPMLIB_Process)(exchange->buffer, exchange->size, exchange->capacity,
                                            (unsigned char *)exchange->request.data,
                                            (uint32_t)exchange->request.size);
    return exchange->result;
}

struct bytes exchange_ask(uint32_t code, size_t count, const uint32_t *words)
{
    static unsigned char *response;
    static uint32_t capacity;
    uint32_t size = 0;
    uint8_t command[HEADER_SIZE + 4 * MAX_WORDS];
    struct exchange own = {{command, HEADER_SIZE + 4 * count}, &response, &size, &capacity, 0, 0};

    put_number(command, 2, TPM2_ST_NO_SESSIONS);
    put_number(command + SIZE_OFFSET, 4, (uint32_t)own.request.size);
    put_number(command + CODE_OFFSET, 4, code);
    for (size_t i = 0; i < count; i++)
        put_number(command + HEADER_SIZE + 4 * i, 4, words[i]);
    exchange_run_in_libtpms(&own);
    struct bytes reply = exchange_response(&own);
    if (wire_code(reply) || !take(&reply, HEADER_SIZE).data)
        return (struct bytes){NULL, 0};
    return reply;
}

void exchange_substitute(struct exchange *exchange, struct bytes response)
{
    exchange->is_substituted = true;
    exchange->result = TPM_SIZE;
    if (*exchange->capacity < response.size) {
        unsigned char *larger = realloc(*exchange->buffer, response.size);

        if (!larger)
            return;
        *exchange->buffer = larger;
        *exchange->capacity = (uint32_t)response.size;
    }
    memcpy(*exchange->buffer, response.data, response.size);
    *exchange->size = (uint32_t)response.size;
    exchange->result = TPM_SUCCESS;
}

struct bytes exchange_response(const struct exchange *exchange)
{
    return (struct bytes){*exchange->buffer, exchange->result ? 0 : *exchange->size};
}
