#include "persona/room.h"

#include <string.h>

#include "common/tpm2.h"
#include "swtpm/exchange.h"

#define MAX_ACTIVE_SESSIONS 64
#define LEAST_GAP_LIMIT 255
#define LIST_HEAD_SIZE 9 /* moreData, the capability and a count */

/* The sequence number under which each session is saved, or 0. */
static uint32_t saved_as[MAX_ACTIVE_SESSIONS];
static uint32_t last_sequence;

static bool is_session(uint32_t handle)
{
    return handle >> 24 == TPM2_HT_HMAC_SESSION || handle >> 24 == TPM2_HT_POLICY_SESSION;
}

static void add(struct needs *needs, uint32_t limit, uint32_t size, uint16_t rc)
{
    if (needs->count < MAX_NEEDS)
        needs->list[needs->count++] = (struct need){KIND_LIMIT, limit, size, rc, false};
}

/* Returns the first entry of a capability, from `first` on. */
static struct bytes first_entry(uint32_t capability, uint32_t first)
{
    struct bytes list = exchange_ask(TPM2_CC_GET_CAPABILITY, 3, (uint32_t[]){capability, first, 1});

    take(&list, LIST_HEAD_SIZE);
    return list;
}

uint32_t room_stock_property(uint32_t id)
{
    return number_at(first_entry(TPM2_CAP_TPM_PROPERTIES, id), 4, 4);
}

/* Takes a TPM2B_NV_PUBLIC, and returns its attributes and its size. */
static uint32_t size_of_index(struct bytes from, uint32_t *attributes)
{
    struct bytes public = take_sized(&from, 2);

    take(&public, 6); /* nvIndex, nameAlg */
    *attributes = take_number(&public, 4);
    take_sized(&public, 2); /* authPolicy */
    return take_number(&public, 2);
}

/* A data sheet's figure is what is free beside the maker's own indices. */
static uint32_t owners_bytes(void)
{
    uint32_t total = 0;

    for (uint32_t next = TPM2_HT_NV_INDEX << 24, index = 0, attributes = 0;
         (index = number_at(first_entry(TPM2_CAP_HANDLES, next), 0, 4)) >= next; next = index + 1) {
        uint32_t size = size_of_index(exchange_ask(TPM2_CC_NV_READ_PUBLIC, 1, &index), &attributes);

        total += attributes & TPMA_NV_PLATFORMCREATE ? 0 : size;
    }
    return total;
}

static void add_index(struct needs *needs)
{
    struct bytes parameters = needs->parameters;
    uint32_t attributes = 0;

    take_sized(&parameters, 2); /* auth */
    uint32_t size = size_of_index(parameters, &attributes);
    if ((attributes & TPMA_NV_TYPE) == TPMA_NV_COUNTER)
        add(needs, ROOM_COUNTERS, room_stock_property(TPM2_PT_NV_COUNTERS) + 1, TPM2_RC_NV_SPACE);
    if (size)
        add(needs, ROOM_NV_BYTES, owners_bytes() + size, TPM2_RC_NV_SPACE);
}

/* Every limit is 2^n - 1, so the gap is rounded down to a power of two, which traces repeat. */
static void add_gap(struct needs *needs)
{
    uint32_t gap = 0;

    for (size_t i = 0; i < MAX_ACTIVE_SESSIONS; i++) {
        if (saved_as[i] && last_sequence + 1 - saved_as[i] > gap)
            gap = last_sequence + 1 - saved_as[i];
    }
    while (gap & (gap - 1))
        gap &= gap - 1;
    if (gap > LEAST_GAP_LIMIT)
        add(needs, TPM2_PT_CONTEXT_GAP_MAX, gap, TPM2_RC_CONTEXT_GAP);
}

void room_add_needs(struct bytes request, struct needs *needs)
{
    uint32_t code = needs->count ? wire_code(request) : 0;

    if (code == TPM2_CC_CONTEXT_SAVE && is_session(number_at(request, HEADER_SIZE, 4)))
        add_gap(needs);
    if (needs->is_audited) /* A command of ours would end an exclusive audit. */
        return;
    if (code == TPM2_CC_EVICT_CONTROL &&
        number_at(request, HEADER_SIZE + 4, 1) == TPM2_HT_TRANSIENT)
        add(needs, ROOM_PERSISTENT_KEYS, room_stock_property(TPM2_PT_HR_PERSISTENT) + 1,
            TPM2_RC_NV_SPACE);
    if (code == TPM2_CC_NV_DEFINE_SPACE)
        add_index(needs);
}

void room_note(struct bytes request, struct bytes response)
{
    uint32_t code = wire_code(response) == 0 ? wire_code(request) : 0;
    bool has_loaded = code == TPM2_CC_CONTEXT_LOAD || code == TPM2_CC_START_AUTH_SESSION;
    uint32_t handle = number_at(has_loaded ? response : request, HEADER_SIZE, 4);

    if (code == TPM2_CC_STARTUP)
        memset(saved_as, 0, sizeof saved_as);
    if (!is_session(handle))
        return;
    if (code == TPM2_CC_CONTEXT_SAVE) /* The response begins with a sequence number of 64 bits. */
        last_sequence = saved_as[handle % MAX_ACTIVE_SESSIONS] =
            number_at(response, HEADER_SIZE + 4, 4);
    else if (has_loaded || code == TPM2_CC_FLUSH_CONTEXT)
        saved_as[handle % MAX_ACTIVE_SESSIONS] = 0;
}
