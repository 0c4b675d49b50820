/* Algorithm 8 of FIPS 204, a row of the matrix at a time. Nothing here is secret or trusted. */
#include <string.h>

#include "mldsa.h"
#include "storage.h"

struct work {
    struct matrix matrix;
    struct factor z[L];
    struct factor minus_t1;
    struct challenge c;
    struct sum product;
    struct poly scratch;
    struct shake hash;
};

/* Algorithm 21 allows one encoding only, so that nobody can make a second signature of a first. */
static bool hints_are_well_formed(const uint8_t *hints)
{
    unsigned first = 0;

    for (unsigned row = 0; row < K; row++) {
        unsigned end = hints[OMEGA + row];

        if (end < first || end > OMEGA)
            return false;
        for (unsigned i = first + 1; i < end; i++) {
            if (hints[i - 1] >= hints[i])
                return false;
        }
        first = end;
    }
    for (unsigned i = first; i < OMEGA; i++) {
        if (hints[i])
            return false;
    }
    return true;
}

static bool response_is_small(const uint8_t *signature)
{
    for (unsigned i = 0; i < L * N; i++) {
        if (reaches(subtract(GAMMA1, unpack(signature + SIGNATURE_Z(0), i, Z_BITS)), GAMMA1 - BETA))
            return false;
    }
    return true;
}

/* Algorithm 40, for a hint of 1. */
static uint32_t hinted_high_bits(uint32_t value)
{
    bool is_above = low_bits(value) >= 1 && low_bits(value) <= GAMMA2;

    return (high_bits(value) + (is_above ? 1 : HIGH_VALUES - 1)) % HIGH_VALUES;
}

/* Absorbs the high bits of one row of A z - c t1 2^D. */
static void absorb_row(struct work *work, unsigned row, const uint8_t *public_key,
                       const uint8_t *hints)
{
    unsigned next = row ? hints[OMEGA + row - 1] : 0;

    matrix_multiply_row(&work->product, &work->matrix, row, work->z, &work->scratch);
    factor_init(&work->minus_t1, public_key + PUBLIC_T1(row), T1_BITS, 0);
    challenge_multiply(&work->scratch, &work->c, &work->minus_t1);
    for (unsigned i = 0; i < N; i++) {
        uint32_t scaled = multiply(work->scratch.at[i], MONTGOMERY(1 << D));
        uint32_t value = add(sum_get(&work->product, i), scaled);
        bool has_hint = next < hints[OMEGA + row] && hints[next] == i;

        work->scratch.at[i] = has_hint ? hinted_high_bits(value) : high_bits(value);
        next += has_hint;
    }
    absorb_commitment(&work->hash, &work->scratch);
}

bool mldsa_verify(const uint8_t *public_key, size_t public_size, const uint8_t *message,
                  size_t message_size, const uint8_t *signature, size_t signature_size)
{
    struct work work;
    uint8_t digest[LONG_HASH_SIZE];

    if (public_size != MLDSA_PUBLIC_SIZE || signature_size != MLDSA_SIGNATURE_SIZE ||
        !hints_are_well_formed(signature + SIGNATURE_HINTS) || !response_is_small(signature))
        return false;
    matrix_init(&work.matrix, public_key);
    for (unsigned j = 0; j < L; j++)
        factor_init(&work.z[j], signature + SIGNATURE_Z(j), Z_BITS, GAMMA1);
    challenge_init(&work.c, signature);
    hash_public_key(digest, public_key);
    hash_message(digest, digest, message, message_size);
    shake_begin(&work.hash, SHAKE256);
    shake_absorb(&work.hash, digest, sizeof digest);
    for (unsigned row = 0; row < K; row++)
        absorb_row(&work, row, public_key, signature + SIGNATURE_HINTS);
    shake_finish(&work.hash, digest, SHORT_HASH_SIZE);
    return memcmp(digest, signature, SHORT_HASH_SIZE) == 0;
}
