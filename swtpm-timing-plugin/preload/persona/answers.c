#include "persona/answers.h"

#include <stdlib.h>
#include <string.h>

#include "common/tpm2.h"
#include "meter/algorithms.h"
#include "persona/room.h"

enum {
    /* TPM2_GetCapability asks for a capability, a first entry and a count ... */
    CAPABILITY_OFFSET = HEADER_SIZE,
    ASKED_OFFSET = HEADER_SIZE + 8,
    QUESTION_SIZE = HEADER_SIZE + 12,
    /* ... and gets moreData, the capability and a list. */
    MORE_DATA_OFFSET = HEADER_SIZE,
    LIST_OFFSET = HEADER_SIZE + 5,
    PROPERTY_SIZE = 8,
    MAX_LISTED_PROPERTIES = 127,
};

/* Takes one entry off a list, and returns whether the chip would have it. */
typedef bool take_entry(const struct persona *persona, struct bytes *list);

static bool take_algorithm(const struct persona *persona, struct bytes *list)
{
    return persona_allows(persona, KIND_ALGORITHM, take_number(list, 2));
}

static bool take_algorithm_property(const struct persona *persona, struct bytes *list)
{
    struct bytes entry = take(list, 6);

    return take_algorithm(persona, &entry);
}

static bool take_command(const struct persona *persona, struct bytes *list)
{
    uint32_t code = take_number(list, 4) & (TPMA_CC_VENDOR | TPMA_CC_INDEX);

    return persona_allows(persona, KIND_COMMAND, code);
}

static bool take_vendor_command(const struct persona *persona, struct bytes *list)
{
    bool is_vendors = number_at(*list, 0, 4) & TPMA_CC_VENDOR;

    return take_command(persona, list) && is_vendors;
}

static bool take_curve(const struct persona *persona, struct bytes *list)
{
    return persona_allows(persona, KIND_CURVE, take_number(list, 2));
}

static bool take_bank(const struct persona *persona, struct bytes *list)
{
    uint32_t hash = take_number(list, 2);

    take_sized(list, 1);
    return persona_allows(persona, KIND_PCR_BANK, hash);
}

static bool take_digest(const struct persona *persona, struct bytes *list)
{
    uint32_t hash = take_number(list, 2);

    take(list, digest_size(hash));
    return persona_allows(persona, KIND_ALGORITHM, hash);
}

static bool has_succeeded(const struct exchange *exchange, size_t list_offset)
{
    struct bytes response = exchange_response(exchange);

    return response.size >= list_offset + 4 && number_at(response, CODE_OFFSET, 4) == 0;
}

/* Cuts a list in the response down to `most` of the chip's entries. Returns how many it had. */
static uint32_t filter(const struct persona *persona, struct exchange *exchange, size_t offset,
                       take_entry *take_one, uint32_t most)
{
    if (!has_succeeded(exchange, offset))
        return 0;
    uint8_t *response = *exchange->buffer;
    uint8_t *end = response + offset + 4;
    struct bytes rest = {response + offset, *exchange->size - offset};
    uint32_t found = 0;

    for (uint32_t count = take_number(&rest, 4); count > 0 && rest.size > 0; count--) {
        const uint8_t *entry = rest.data;

        if (take_one(persona, &rest) && found++ < most) {
            memmove(end, entry, (size_t)(rest.data - entry));
            end += rest.data - entry;
        }
    }
    memmove(end, rest.data, rest.size);
    *exchange->size = (uint32_t)((size_t)(end - response) + rest.size);
    put_number(response + SIZE_OFFSET, 4, *exchange->size);
    put_number(response + offset, 4, found < most ? found : most);
    return found;
}

/* Runs the request with another number at its end. */
static void run_asking_for(struct exchange *exchange, size_t size_of_number, uint32_t number)
{
    struct bytes original = exchange->request;
    uint8_t changed[QUESTION_SIZE];

    memcpy(changed, original.data, original.size);
    put_number(changed + original.size - size_of_number, size_of_number, number);
    exchange->request.data = changed;
    exchange_run_in_libtpms(exchange);
    exchange->request = original;
}

/* All of libtpms's entries fit into one response, so a page of any size can be cut from that. */
static uint32_t answer_list(const struct persona *persona, struct exchange *exchange,
                            take_entry *take_one)
{
    uint32_t asked = number_at(exchange->request, ASKED_OFFSET, 4);

    run_asking_for(exchange, 4, UINT32_MAX);
    uint32_t found = filter(persona, exchange, LIST_OFFSET, take_one, asked);
    if (found > asked)
        (*exchange->buffer)[MORE_DATA_OFFSET] = 1;
    return found;
}

static uint32_t count_of(const struct persona *persona, uint32_t capability, take_entry *take_one)
{
    uint8_t question[QUESTION_SIZE] = {[CODE_OFFSET - 1] = QUESTION_SIZE};
    unsigned char *response = NULL;
    uint32_t size = 0;
    uint32_t capacity = 0;
    struct exchange own = {{question, sizeof question}, &response, &size, &capacity, 0, false};

    put_number(question, 2, TPM2_ST_NO_SESSIONS);
    put_number(question + CODE_OFFSET, 4, TPM2_CC_GET_CAPABILITY);
    put_number(question + CAPABILITY_OFFSET, 4, capability);
    uint32_t count = answer_list(persona, &own, take_one);
    free(response);
    return count;
}

static uint32_t room_left(const struct persona *persona, uint32_t room, uint32_t held_id,
                          uint32_t stock)
{
    uint32_t most = persona_limit(persona, room);
    uint32_t held = room_stock_property(held_id);
    uint32_t left = most > held ? most - held : 0;

    return left < stock ? left : stock;
}

/* Linux reads exactly TPM_PT_TOTAL_COMMANDS commands, so the counts must be those of the lists. */
static uint32_t property(const struct persona *persona, uint32_t id, uint32_t stock)
{
    static struct {
        uint32_t commands, vendor_commands, curves;
    } counts;

    if (!counts.commands) {
        counts.commands = count_of(persona, TPM2_CAP_COMMANDS, take_command);
        counts.vendor_commands = count_of(persona, TPM2_CAP_COMMANDS, take_vendor_command);
        counts.curves = count_of(persona, TPM2_CAP_ECC_CURVES, take_curve);
    }
    switch (id) {
    case TPM2_PT_TOTAL_COMMANDS:
        return counts.commands;
    case TPM2_PT_LIBRARY_COMMANDS:
        return counts.commands - counts.vendor_commands;
    case TPM2_PT_VENDOR_COMMANDS:
        return counts.vendor_commands;
    case TPM2_PT_LOADED_CURVES:
        return counts.curves;
    case TPM2_PT_HR_PERSISTENT_AVAIL:
        return room_left(persona, ROOM_PERSISTENT_KEYS, TPM2_PT_HR_PERSISTENT, stock);
    case TPM2_PT_NV_COUNTERS_AVAIL:
        return room_left(persona, ROOM_COUNTERS, TPM2_PT_NV_COUNTERS, stock);
    default:
        return persona_property(persona, id, stock);
    }
}

/* Appends the chip's properties from `first` to the end of that group, and returns their count. */
static size_t list_properties(const struct persona *persona, uint32_t first, uint8_t *list,
                              size_t count)
{
    uint32_t question[] = {TPM2_CAP_TPM_PROPERTIES, first, UINT32_MAX};
    struct bytes stock = exchange_ask(TPM2_CC_GET_CAPABILITY, 3, question);

    take(&stock, LIST_OFFSET + 4 - HEADER_SIZE);
    while (stock.size >= PROPERTY_SIZE && count < MAX_LISTED_PROPERTIES) {
        struct bytes entry = take(&stock, PROPERTY_SIZE);

        if (persona_allows(persona, KIND_LIMIT, number_at(entry, 0, 4)))
            memcpy(list + PROPERTY_SIZE * count++, entry.data, PROPERTY_SIZE);
    }
    return count;
}

static void answer_properties(const struct persona *persona, struct exchange *exchange)
{
    uint8_t response[LIST_OFFSET + 4 + MAX_LISTED_PROPERTIES * PROPERTY_SIZE];
    uint8_t *list = response + LIST_OFFSET + 4;
    uint32_t first = number_at(exchange->request, CAPABILITY_OFFSET + 4, 4);
    uint32_t asked = number_at(exchange->request, ASKED_OFFSET, 4);

    exchange_run_in_libtpms(exchange);
    if (!has_succeeded(exchange, LIST_OFFSET))
        return;
    memcpy(response, *exchange->buffer, LIST_OFFSET);
    size_t count = list_properties(persona, first, list, 0);
    if (first < TPM2_PT_VARIABLE && persona_property(persona, QUIRK_PROPERTIES_RUN_ON, 0))
        count = list_properties(persona, TPM2_PT_VARIABLE, list, count);
    response[MORE_DATA_OFFSET] = count > asked;
    count = count > asked ? asked : count;
    for (uint8_t *at = list; at < list + count * PROPERTY_SIZE; at += PROPERTY_SIZE) {
        struct bytes entry = {at, PROPERTY_SIZE};

        put_number(at + 4, 4, property(persona, number_at(entry, 0, 4), number_at(entry, 4, 4)));
    }
    size_t size = LIST_OFFSET + 4 + count * PROPERTY_SIZE;
    put_number(response + SIZE_OFFSET, 4, (uint32_t)size);
    put_number(response + LIST_OFFSET, 4, (uint32_t)count);
    exchange_substitute(exchange, (struct bytes){response, size});
}

static void answer_capability(const struct persona *persona, struct exchange *exchange)
{
    switch (number_at(exchange->request, CAPABILITY_OFFSET, 4)) {
    case TPM2_CAP_ALGS:
        answer_list(persona, exchange, take_algorithm_property);
        break;
    case TPM2_CAP_COMMANDS:
    case TPM2_CAP_PP_COMMANDS:
    case TPM2_CAP_AUDIT_COMMANDS:
        answer_list(persona, exchange, take_command);
        break;
    case TPM2_CAP_ECC_CURVES:
        answer_list(persona, exchange, take_curve);
        break;
    case TPM2_CAP_PCRS: /* has no pages */
        exchange_run_in_libtpms(exchange);
        filter(persona, exchange, LIST_OFFSET, take_bank, UINT32_MAX);
        break;
    case TPM2_CAP_TPM_PROPERTIES:
        answer_properties(persona, exchange);
        break;
    default:
        exchange_run_in_libtpms(exchange);
    }
}

/* A TPM gives no more random bytes at a time than its longest digest has. */
static void answer_random(const struct persona *persona, struct exchange *exchange)
{
    uint32_t asked = number_at(exchange->request, HEADER_SIZE, 2);
    uint32_t most = persona_limit(persona, TPM2_PT_MAX_DIGEST);

    run_asking_for(exchange, 2, asked < most ? asked : most);
}

/* An event is hashed with every hash that the TPM has. The digests follow parameterSize. */
static void answer_event(const struct persona *persona, struct exchange *exchange)
{
    exchange_run_in_libtpms(exchange);
    struct bytes whole = exchange_response(exchange);
    uint32_t outside = (uint32_t)whole.size - number_at(whole, HEADER_SIZE, 4);

    if (!has_succeeded(exchange, HEADER_SIZE + 4))
        return;
    filter(persona, exchange, HEADER_SIZE + 4, take_digest, UINT32_MAX);
    put_number(*exchange->buffer + HEADER_SIZE, 4, *exchange->size - outside);
}

uint32_t answer_refusal(const struct persona *persona, struct bytes request,
                        const struct need *unmet)
{
    bool is_long_read = wire_code(request) == TPM2_CC_NV_READ && unmet->id == TPM2_PT_NV_BUFFER_MAX;

    return is_long_read ? persona_property(persona, QUIRK_LONG_NV_READ_RC, unmet->rc) : unmet->rc;
}

void answer_as(const struct persona *persona, const struct needs *needs, struct exchange *exchange)
{
    uint32_t code = needs->has_hmac ? 0 : number_at(exchange->request, CODE_OFFSET, 4);
    size_t size = exchange->request.size;

    if (code == TPM2_CC_GET_CAPABILITY && size == QUESTION_SIZE) {
        answer_capability(persona, exchange);
    } else if (code == TPM2_CC_GET_RANDOM && size == HEADER_SIZE + 2) {
        answer_random(persona, exchange);
    } else if (code == TPM2_CC_PCR_EVENT || code == TPM2_CC_EVENT_SEQUENCE_COMPLETE) {
        answer_event(persona, exchange);
    } else {
        exchange_run_in_libtpms(exchange);
        if (code == TPM2_CC_INCREMENTAL_SELF_TEST)
            filter(persona, exchange, HEADER_SIZE, take_algorithm, UINT32_MAX);
    }
}
