#pragma once

#include <openssl/bn.h>
#include <stdbool.h>

#include "meter/wire.h"

bool selftest_is_hmac_pad(struct bytes data);
bool selftest_is_ecc_digest(struct bytes data);
bool selftest_is_ecc_key(const BIGNUM *scalar);
bool selftest_is_rsa_key(const BIGNUM *modulus);
