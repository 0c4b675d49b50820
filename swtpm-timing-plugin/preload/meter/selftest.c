/*
 * libtpms tests each TPM 2.0 algorithm inside the first command that uses it. A
 * chip has done so by then, so that work must not be charged. Running the tests
 * ahead would change what TPM2_IncrementalSelfTest answers; instead they are
 * known by the first bytes of the reference implementation's test vectors.
 *
 * A guest can send those bytes too, so they never decide alone. Each test is also known by where
 * its data lie, by the order of its steps, or by coming first.
 */
#include "meter/selftest.h"

#include "swtpm/intercept.h"

#define MARK_SIZE 8
#define HMAC_INNER_PAD 0x36
#define HMAC_OUTER_PAD 0x5c

static const uint64_t hash_key = 0xa0ed5c9ad24a2140;
static const uint64_t kdf_key = 0x271fa08bbdc5060e;
static const uint64_t ecc_digest = 0x78d5d4564361db97;
static const uint64_t ecc_key = 0xdf8da4a388f67696;
static const uint64_t rsa_modulus = 0x9112f5079d5f6b1c;

static uint64_t mark_of_bytes(struct bytes data)
{
    uint64_t mark = 0;

    for (size_t i = 0; i < MARK_SIZE && i < data.size; i++)
        mark = mark << 8 | data.data[i];
    return mark;
}

/* Reads every bit whatever its value, since the number may be a private key. */
static uint64_t mark_of_number(const BIGNUM *number, int bits)
{
    uint64_t mark = 0;

    for (int i = 1; i <= MARK_SIZE * 8; i++)
        mark = mark << 1 | (uint64_t)BN_is_bit_set(number, bits - i);
    return mark;
}

static bool is_pad_of(uint64_t mark, uint64_t key)
{
    const uint64_t each_byte = 0x0101010101010101;

    return (mark ^ key) == HMAC_INNER_PAD * each_byte || (mark ^ key) == HMAC_OUTER_PAD * each_byte;
}

bool selftest_is_hmac_pad(struct bytes data)
{
    uint64_t mark = mark_of_bytes(data);

    return is_pad_of(mark, hash_key) || is_pad_of(mark, kdf_key);
}

bool selftest_is_vector(struct bytes data)
{
    return data.size && intercept_in_libtpms_file(data.data);
}

bool selftest_is_ecc_digest(struct bytes data)
{
    return mark_of_bytes(data) == ecc_digest && selftest_is_vector(data);
}

static bool ecdh_is_tested;

void selftest_expect(void)
{
    ecdh_is_tested = false;
}

/* Numbers have no place to go by. But no key of a guest's is multiplied before this test has run.
 */
bool selftest_is_ecdh(const BIGNUM *scalar, bool is_asked_for)
{
    if ((ecdh_is_tested && !is_asked_for) || !scalar || mark_of_number(scalar, 256) != ecc_key)
        return false;
    ecdh_is_tested = true;
    return true;
}

bool selftest_is_rsa_key(const BIGNUM *modulus)
{
    return modulus && mark_of_number(modulus, 2048) == rsa_modulus;
}
