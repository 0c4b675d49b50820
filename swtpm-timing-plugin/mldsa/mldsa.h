/*
 * ML-DSA-44, written from FIPS 204. It is for experiments, and has not been audited.
 *
 * It uses no heap, and of the C library only what copies, compares and fills. storage.h describes
 * its three variants, whose outputs are the same.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MLDSA_SEED_SIZE 32
#define MLDSA_PUBLIC_SIZE 1312
#define MLDSA_PRIVATE_SIZE 2560
#define MLDSA_SIGNATURE_SIZE 2420

/* Every function is of the standard's pure form, with an empty context. */
void mldsa_generate(uint8_t public_key[MLDSA_PUBLIC_SIZE], uint8_t private_key[MLDSA_PRIVATE_SIZE],
                    const uint8_t seed[MLDSA_SEED_SIZE]);

/* `random` is fresh for a hedged signature, and zeros for a deterministic one. */
void mldsa_sign(uint8_t signature[MLDSA_SIGNATURE_SIZE],
                const uint8_t private_key[MLDSA_PRIVATE_SIZE], const uint8_t *message,
                size_t message_size, const uint8_t random[MLDSA_SEED_SIZE]);

bool mldsa_verify(const uint8_t *public_key, size_t public_size, const uint8_t *message,
                  size_t message_size, const uint8_t *signature, size_t signature_size);
