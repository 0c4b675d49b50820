#include "record/subject.h"

#include "common/tpm2.h"
#include "swtpm/exchange.h"

#define PCR_COUNT 24
#define REMEMBERED_KEYS 256
#define TPM_ORD_EXTEND 0x14

/* A key that has been forgotten gets a new number. */
static uint32_t number_of(struct bytes public)
{
    static uint64_t hashes[REMEMBERED_KEYS];
    static uint32_t count;
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */

    for (size_t i = 0; i < public.size; i++)
        hash = (hash ^ public.data[i]) * UINT64_C(0x100000001b3);
    for (uint32_t number = count; number > 0 && count - number < REMEMBERED_KEYS; number--) {
        if (hashes[number % REMEMBERED_KEYS] == hash)
            return number;
    }
    hashes[++count % REMEMBERED_KEYS] = hash;
    return count;
}

static const char *use_of(struct bytes public)
{
    static const char *const uses[] = {"sealed", "sealed",      "decrypt",      "storage",
                                       "sign",   "attestation", "sign-decrypt", "sign-decrypt"};
    uint32_t bits = TPMA_OBJECT_RESTRICTED | TPMA_OBJECT_DECRYPT | TPMA_OBJECT_SIGN;

    return uses[(number_at(public, 4, 4) & bits) / TPMA_OBJECT_RESTRICTED];
}

/* Returns bytes that begin with the key's TPM2B_PUBLIC, or none. */
static struct bytes find_public(struct bytes request, struct bytes response,
                                const struct needs *needs)
{
    uint32_t code = wire_code(request);
    uint32_t handle = number_at(request, HEADER_SIZE + 4 * (code == TPM2_CC_CERTIFY), 4);
    struct bytes rest = code == TPM2_CC_LOAD ? needs->parameters : response;

    if (wire_creates_object(request)) /* a handle, except after TPM2_Create, and parameterSize */
        take(&rest, HEADER_SIZE + (code == TPM2_CC_CREATE ? 4 : 8));
    switch (code) {
    case TPM2_CC_CREATE:
    case TPM2_CC_CREATE_LOADED:
    case TPM2_CC_LOAD:
        take_sized(&rest, 2); /* the private part */
        return rest;
    case TPM2_CC_CREATE_PRIMARY:
        return rest;
    case TPM2_CC_CERTIFY:
    case TPM2_CC_QUOTE:
    case TPM2_CC_RSA_DECRYPT:
    case TPM2_CC_RSA_ENCRYPT:
    case TPM2_CC_SIGN:
    case TPM2_CC_START_AUTH_SESSION:
    case TPM2_CC_VERIFY_SIGNATURE:
        if (!needs->is_audited && handle >> 24 >= TPM2_HT_TRANSIENT)
            return exchange_ask(TPM2_CC_READ_PUBLIC, 1, &handle);
        break;
    default:
        break;
    }
    return (struct bytes){NULL, 0};
}

struct subject subject_of(struct bytes request, struct bytes response, const struct needs *needs)
{
    struct subject subject = {NO_PCR, 0, NULL};
    uint32_t code = wire_code(request);
    bool extends = needs ? code == TPM2_CC_PCR_EXTEND || code == TPM2_CC_PCR_EVENT ||
                               code == TPM2_CC_EVENT_SEQUENCE_COMPLETE
                         : code == TPM_ORD_EXTEND;

    if (extends && number_at(request, HEADER_SIZE, 4) < PCR_COUNT)
        subject.pcr = number_at(request, HEADER_SIZE, 4);
    if (!needs || wire_code(response))
        return subject;
    struct bytes rest = find_public(request, response, needs);
    struct bytes public = take_sized(&rest, 2);
    if (public.size) {
        subject.key = number_of(public);
        subject.key_use = use_of(public);
    }
    return subject;
}
