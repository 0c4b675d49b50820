/*
 * Counts the work of the command that libtpms is running. openssl.c and
 * swtpm/callbacks.c report what they intercept; this decides what a chip would have done.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "meter/wire.h"
#include "meter/work.h"

void meter_begin(bool tpm2, struct bytes request);
struct work *meter_end(struct bytes response);
bool meter_is_running(void);

/* `context` tells concurrent hashes apart; `buffered` is what it holds of an unfinished block. */
void meter_hash_update(enum hash hash, const void *context, size_t buffered, struct bytes data);
void meter_hash_final(enum hash hash, const void *context, uint64_t total_bytes);

/* Call before counting each RSA operation, and leave out those for which it returns true. */
bool meter_rsa_is_self_test(enum rsa_op op, bool has_test_key, const void *input);

void meter_rsa(enum rsa_op op, int bits, const char *padding);
void meter_oaep(int bits, enum hash hash);
void meter_kdf(enum hash hash, size_t input_size, size_t output_size);
void meter_modular_power(int modulus_bits);
void meter_ecc(enum ecc_op op, enum curve curve);
void meter_product(enum curve curve, bool by_one);
void meter_curve_used(enum curve curve);
void meter_cipher(const char *cipher, int key_bits, const char *mode, bool encrypt, size_t size);

/* Public-key work that is a self-test's, and is not counted. */
void meter_self_test(void);

/* Whether the command asks for self-tests. They may then run a second time. */
bool meter_is_in_self_test(void);

/* Work for which there is no op. `what` must be a constant. */
void meter_miss(const char *what);

/* These two describe the latest command. The first returns NULL if nothing was missed. */
const char *meter_missed(void);
bool meter_saw_public_key_work(void);

void meter_state_stored(size_t size);
void meter_state_loaded(size_t size);

/* A persona's one change to libtpms's cryptography. Only the meter sees that call of OpenSSL. */
extern bool meter_longest_pss_salt;
