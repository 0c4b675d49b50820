#pragma once

#include <openssl/bn.h>
#include <stdbool.h>

#include "meter/wire.h"

/* An HMAC that begins so is a test only if its data are test vectors too. */
bool selftest_is_hmac_pad(struct bytes data);
bool selftest_is_vector(struct bytes data);

bool selftest_is_ecc_digest(struct bytes data);
bool selftest_is_ecdh(const BIGNUM *scalar, bool is_asked_for);
bool selftest_is_rsa_key(const BIGNUM *modulus);

/* Call after TPM2_Startup, when the tests are due again. */
void selftest_expect(void);
