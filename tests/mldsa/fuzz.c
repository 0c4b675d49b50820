/* The input is a signature, a public key and a message. Either of the first two may be cut. */
#include <stdlib.h>
#include <string.h>

#include "mldsa.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Each part gets an allocation of its own, so that reading past it is seen. */
static uint8_t *take(const uint8_t **data, size_t *left, size_t *size)
{
    *size = *size < *left ? *size : *left;
    uint8_t *copy = malloc(*size ? *size : 1);
    if (!copy)
        abort();
    memcpy(copy, *data, *size);
    *data += *size;
    *left -= *size;
    return copy;
}

/* Signing is run here too, once, so that the sanitizers see it. */
static void sign_once(void)
{
    static uint8_t public_key[MLDSA_PUBLIC_SIZE];
    static uint8_t private_key[MLDSA_PRIVATE_SIZE];
    static uint8_t signature[MLDSA_SIGNATURE_SIZE];
    static const uint8_t seed[MLDSA_SEED_SIZE];
    static bool is_done;

    if (is_done)
        return;
    is_done = true;
    mldsa_generate(public_key, private_key, seed);
    mldsa_sign(signature, private_key, NULL, 0, seed);
    if (!mldsa_verify(public_key, sizeof public_key, NULL, 0, signature, sizeof signature))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t signature_size = MLDSA_SIGNATURE_SIZE;
    size_t public_size = MLDSA_PUBLIC_SIZE;
    uint8_t *signature = take(&data, &size, &signature_size);
    uint8_t *public_key = take(&data, &size, &public_size);

    sign_once();
    if (mldsa_verify(public_key, public_size, data, size, signature, signature_size) &&
        (size != strlen("message") || memcmp(data, "message", size) != 0))
        abort(); /* No other message was ever signed. */
    free(signature);
    free(public_key);
    return 0;
}
