/*
 * Names a command from a guest's bytes. It reads codes, sizes and algorithm numbers, which no
 * session encrypts, and turns them into words of its own: no byte of a request or a response is
 * copied out.
 */
#include "meter/wire.h"

#include <stdio.h>
#include <string.h>

#include "common/tpm2.h"
#include "meter/algorithms.h"
#include "meter/commands.h"
#include "meter/primary.h"

enum {
    TPM_TAG_RSP_COMMAND = 0xc4,
    TPM_RC_FAIL = 0x09,
    TPM_ORD_LOAD_KEY = 0x20,
    TPM_ORD_GET_PUB_KEY = 0x21,
    TPM_ORD_LOAD_KEY_2 = 0x41,
    TPM_ORD_EXECUTE_TRANSPORT = 0xe7,
};

static uint32_t code_of(struct bytes message)
{
    return number_at(message, CODE_OFFSET, 4);
}

/* Returns what follows the handles and the sessions of a TPM 2.0 request. */
static struct bytes parameters(struct bytes request, size_t handles)
{
    bool has_sessions = number_at(request, 0, 2) == TPM2_ST_SESSIONS;

    take(&request, HEADER_SIZE + 4 * handles);
    if (has_sessions)
        take_sized(&request, 4);
    return request;
}

/* Returns the algorithm that follows the first parameter, which is a sized buffer. */
static const char *second_parameter(struct bytes request, size_t handles)
{
    struct bytes rest = parameters(request, handles);

    take_sized(&rest, 2);
    return algorithm_in_variant(take_number(&rest, 2));
}

static void add_to_variant(struct work *work, const char *part)
{
    size_t length = strlen(work->variant);

    if (part)
        (void)snprintf(work->variant + length, NAME_SIZE - length, "%s%s", length ? ":" : "", part);
}

static struct bytes template_of(struct bytes request)
{
    struct bytes rest = parameters(request, 1);

    take_sized(&rest, 2); /* inSensitive */
    return take_sized(&rest, 2);
}

static void describe_creation(struct bytes request, const struct keys_used *used, struct work *work)
{
    struct bytes template = template_of(request);

    if (number_at(request, HEADER_SIZE, 1) == TPM2_HT_PERMANENT)
        work->template_id = primary_id(number_at(request, HEADER_SIZE, 4), template);

    uint32_t type = take_number(&template, 2);
    if (type == TPM2_ALG_SYMCIPHER) {
        take(&template, 6);       /* nameAlg, objectAttributes */
        take_sized(&template, 2); /* authPolicy */
        const char *cipher = algorithm_in_variant(take_number(&template, 2));
        if (cipher && work->rc == 0)
            (void)snprintf(work->variant, NAME_SIZE, "%s%u", cipher, take_number(&template, 2));
    } else {
        add_to_variant(work, type == TPM2_ALG_KEYEDHASH ? "keyedhash" : used->key);
    }
}

static void describe_tpm2(struct bytes request, struct bytes response, const struct keys_used *used,
                          struct work *work)
{
    if (wire_creates_object(request)) {
        describe_creation(request, used, work);
        return;
    }
    if (code_of(request) == TPM2_CC_SELF_TEST) {
        add_to_variant(work, number_at(parameters(request, 0), 0, 1) ? "full" : NULL);
        return;
    }
    add_to_variant(work, used->key);
    switch (code_of(request)) {
    case TPM2_CC_SIGN: /* the scheme may be the key's own, so only the signature tells */
        add_to_variant(work, algorithm_in_variant(number_at(response, HEADER_SIZE + 4, 2)));
        break;
    case TPM2_CC_VERIFY_SIGNATURE:
        add_to_variant(work, second_parameter(request, 1));
        break;
    case TPM2_CC_RSA_ENCRYPT:
    case TPM2_CC_RSA_DECRYPT:
        add_to_variant(work, used->padding);
        break;
    case TPM2_CC_HASH:
        add_to_variant(work, second_parameter(request, 0));
        break;
    case TPM2_CC_SEQUENCE_UPDATE:
        add_to_variant(work, used->hash);
        break;
    case TPM2_CC_ENCRYPT_DECRYPT:
    case TPM2_CC_ENCRYPT_DECRYPT_2:
        add_to_variant(work, used->cipher);
        break;
    default:
        break;
    }
}

/* Names a key by the TPM_KEY_PARMS at an offset. */
static const char *key_at(struct bytes message, size_t offset)
{
    return rsa_key_names[rsa_size_of(number_at(message, offset + 12, 4))];
}

static void describe_tpm12(struct bytes request, struct bytes response,
                           const struct keys_used *used, struct work *work)
{
    const char *key = used->key;

    switch (work->rc == 0 ? code_of(request) : 0) {
    case TPM_ORD_EXECUTE_TRANSPORT: /* named after the command inside, if that succeeded */
        take(&request, HEADER_SIZE);
        take(&response, HEADER_SIZE + 12); /* currentTicks, locality */
        if (code_of(take_sized(&response, 4)) == 0)
            command_name(false, code_of(take_sized(&request, 4)), work->variant);
        break;
    case TPM_ORD_LOAD_KEY: /* the key that is loaded, and not its parent */
    case TPM_ORD_LOAD_KEY_2:
        key = key_at(request, HEADER_SIZE + 4 + 11);
        break;
    case TPM_ORD_GET_PUB_KEY:
        key = key_at(response, HEADER_SIZE);
        break;
    default:
        break;
    }
    add_to_variant(work, key);
}

void wire_command_name(bool tpm2, struct bytes request, char name[NAME_SIZE])
{
    command_name(tpm2, code_of(request), name);
}

uint32_t wire_code(struct bytes message)
{
    return code_of(message);
}

bool wire_creates_object(struct bytes request)
{
    uint32_t code = code_of(request);

    return code == TPM2_CC_CREATE || code == TPM2_CC_CREATE_PRIMARY ||
           code == TPM2_CC_CREATE_LOADED;
}

bool wire_creates_key_pair(struct bytes request)
{
    uint32_t type = wire_creates_object(request) ? number_at(template_of(request), 0, 2) : 0;

    return type == TPM2_ALG_RSA || type == TPM2_ALG_ECC;
}

struct bytes wire_error(bool tpm2, uint32_t tpm12_code, uint32_t tpm2_code)
{
    static uint8_t response[HEADER_SIZE] = {[CODE_OFFSET - 1] = HEADER_SIZE};

    put_number(response, 2, tpm2 ? TPM2_ST_NO_SESSIONS : TPM_TAG_RSP_COMMAND);
    put_number(response + CODE_OFFSET, 4, tpm2 ? tpm2_code : tpm12_code);
    return (struct bytes){response, sizeof response};
}

struct bytes wire_failure(bool tpm2)
{
    return wire_error(tpm2, TPM_RC_FAIL, TPM2_RC_FAILURE);
}

void wire_describe(bool tpm2, struct bytes request, struct bytes response,
                   const struct keys_used *used, struct work *work)
{
    wire_command_name(tpm2, request, work->command);
    work->rc = response.size >= HEADER_SIZE ? code_of(response) : UINT32_MAX;
    work->counts[OP_COMMAND] = 1;
    work->counts[OP_IN_BYTE] = (uint32_t)request.size;
    work->counts[OP_OUT_BYTE] = (uint32_t)response.size;
    work->variant[0] = '\0';
    if (tpm2)
        describe_tpm2(request, response, used, work);
    else
        describe_tpm12(request, response, used, work);
}
