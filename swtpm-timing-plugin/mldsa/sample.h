/* What ML-DSA draws from seeds and hashes (FIPS 204, 7.3). */
#pragma once

#include "ring.h"
#include "shake.h"

/* The challenge c has TAU coefficients that are not 0. A set bit of `signs` stands for -1. */
struct sparse {
    uint8_t positions[TAU];
    uint64_t signs;
};

/* One polynomial of the matrix A, a coefficient at a time. */
void matrix_entry_begin(struct shake *stream, const uint8_t *rho, unsigned row, unsigned column);
uint32_t matrix_entry_next(struct shake *stream);

/* One polynomial of s1 or s2, packed as the private key has it. */
void sample_secret(uint8_t *packed, const uint8_t seed[LONG_HASH_SIZE], unsigned nonce);

/* Adds one polynomial of the mask y. */
void add_mask(struct poly *sum, const uint8_t seed[LONG_HASH_SIZE], unsigned nonce);

void sample_challenge(struct sparse *challenge, const uint8_t hash[SHORT_HASH_SIZE]);

/* The message's representative mu, from the public key's hash tr. The two may be one buffer. */
void hash_message(uint8_t *mu, const uint8_t *tr, const uint8_t *message, size_t size);

void hash_public_key(uint8_t tr[LONG_HASH_SIZE], const uint8_t *public_key);

/* Absorbs one polynomial of w1, whose coefficients are at most 43. */
void absorb_commitment(struct shake *hash, const struct poly *high);
