#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/bytes.h"
#include "meter/work.h"

/* What the meter saw of the keys that a command used. Each may be NULL. */
struct keys_used {
    const char *key;     /* "rsa2048", "p256" */
    const char *padding; /* of an RSA operation: "oaep" */
    const char *hash;    /* the one that did most of the hashing */
    const char *cipher;  /* with its mode and direction: "aes128:cfb:encrypt" */
};

void wire_command_name(bool tpm2, struct bytes request, char name[NAME_SIZE]);

/* A request's command code, or a response's return code. */
uint32_t wire_code(struct bytes message);

/* Whether a TPM 2.0 request makes an object: Create, CreatePrimary or CreateLoaded. */
bool wire_creates_object(struct bytes request);

/* Whether that object is an RSA or ECC key. */
bool wire_creates_key_pair(struct bytes request);

/* Each returns a response that is only a return code. It lasts until the next is asked for. */
struct bytes wire_error(bool tpm2, uint32_t tpm12_code, uint32_t tpm2_code);
struct bytes wire_failure(bool tpm2);

/* Fills in the name, variant, result, template and sizes. Any bytes at all are safe to pass. */
void wire_describe(bool tpm2, struct bytes request, struct bytes response,
                   const struct keys_used *used, struct work *work);
