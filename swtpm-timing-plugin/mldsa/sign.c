/*
 * Algorithm 7 of FIPS 204. An attempt reveals its challenge, and the polynomial at which it is
 * rejected. Neither depends on the key.
 */
#include <string.h>

#include "mldsa.h"
#include "secrets.h"
#include "storage.h"

struct work {
    struct matrix matrix;
    struct factor s1[L];
    struct factor s2[K];
    struct factor t0[K];
    uint8_t mu[LONG_HASH_SIZE];
    uint8_t mask_seed[LONG_HASH_SIZE];
    struct mask y[L];
    struct sum w[K]; /* then w - c s2, and at last the hints */
    struct challenge c;
    struct poly scratch;
};

static void hash_mask_seed(struct work *work, const uint8_t *private_key, const uint8_t *random)
{
    struct shake hash;

    shake_begin(&hash, SHAKE256);
    shake_absorb(&hash, private_key + PRIVATE_K, SHORT_HASH_SIZE);
    shake_absorb(&hash, random, MLDSA_SEED_SIZE);
    shake_absorb(&hash, work->mu, sizeof work->mu);
    shake_finish(&hash, work->mask_seed, sizeof work->mask_seed);
}

/* w = A y, a column at a time, so that one polynomial of y is enough. */
static void commit(struct work *work, unsigned kappa)
{
    memset(work->w, 0, sizeof work->w);
    for (unsigned column = 0; column < L; column++) {
        mask_init(&work->y[column], work->mask_seed, kappa + column);
        memset(&work->scratch, 0, sizeof work->scratch);
        mask_add(&work->scratch, &work->y[column]);
        ntt(&work->scratch);
        for (unsigned row = 0; row < K; row++)
            matrix_add_product(&work->w[row], &work->matrix, row, column, &work->scratch);
    }
    for (unsigned row = 0; row < K; row++)
        sum_finish(&work->w[row], &work->scratch);
}

static void hash_commitment(struct work *work, uint8_t *signature)
{
    struct shake hash;

    shake_begin(&hash, SHAKE256);
    shake_absorb(&hash, work->mu, sizeof work->mu);
    for (unsigned row = 0; row < K; row++) {
        for (unsigned i = 0; i < N; i++)
            work->scratch.at[i] = high_bits(sum_get(&work->w[row], i));
        absorb_commitment(&hash, &work->scratch);
    }
    shake_finish(&hash, signature, SHORT_HASH_SIZE);
    reveal(signature, SHORT_HASH_SIZE);
}

/* z = y + c s1. Returns whether it is small enough. */
static bool write_response(struct work *work, uint8_t *signature)
{
    for (unsigned j = 0; j < L; j++) {
        uint32_t is_large = 0;

        challenge_multiply(&work->scratch, &work->c, &work->s1[j]);
        mask_add(&work->scratch, &work->y[j]);
        for (unsigned i = 0; i < N; i++)
            is_large |= reaches(work->scratch.at[i], GAMMA1 - BETA);
        if (revealed(is_large))
            return false;
        for (unsigned i = 0; i < N; i++)
            pack(signature + SIGNATURE_Z(j), i, Z_BITS, subtract(GAMMA1, work->scratch.at[i]));
    }
    return true;
}

/* Returns whether the low bits of w - c s2 are small enough. */
static bool subtract_s2(struct work *work)
{
    for (unsigned row = 0; row < K; row++) {
        uint32_t is_large = 0;

        challenge_multiply(&work->scratch, &work->c, &work->s2[row]);
        for (unsigned i = 0; i < N; i++) {
            uint32_t difference = subtract(sum_get(&work->w[row], i), work->scratch.at[i]);

            sum_set(&work->w[row], i, difference);
            is_large |= reaches(low_bits(difference), GAMMA2 - BETA);
        }
        if (revealed(is_large))
            return false;
    }
    return true;
}

/* A hint says that c t0 changes the high bits. Returns whether that is small, and the hints few. */
static bool make_hints(struct work *work)
{
    uint32_t is_large = 0;
    uint32_t count = 0;

    for (unsigned row = 0; row < K; row++) {
        challenge_multiply(&work->scratch, &work->c, &work->t0[row]);
        for (unsigned i = 0; i < N; i++) {
            uint32_t without = sum_get(&work->w[row], i);
            uint32_t change = high_bits(without) ^ high_bits(add(without, work->scratch.at[i]));
            uint32_t hint = (0 - change) >> 31;

            is_large |= reaches(work->scratch.at[i], GAMMA2);
            sum_set(&work->w[row], i, hint);
            count += hint;
        }
    }
    return !revealed(is_large | (OMEGA - count) >> 31);
}

/* Algorithm 20. */
static void write_hints(const struct work *work, uint8_t *hints)
{
    uint8_t count = 0;

    memset(hints, 0, OMEGA);
    for (unsigned row = 0; row < K; row++) {
        for (unsigned i = 0; i < N; i++) {
            if (revealed(sum_get(&work->w[row], i)))
                hints[count++] = (uint8_t)i;
        }
        hints[OMEGA + row] = count;
    }
}

void mldsa_sign(uint8_t signature[MLDSA_SIGNATURE_SIZE],
                const uint8_t private_key[MLDSA_PRIVATE_SIZE], const uint8_t *message,
                size_t message_size, const uint8_t random[MLDSA_SEED_SIZE])
{
    struct work work;

    matrix_init(&work.matrix, private_key);
    for (unsigned j = 0; j < L; j++)
        factor_init(&work.s1[j], private_key + PRIVATE_S1(j), S_BITS, ETA);
    for (unsigned row = 0; row < K; row++) {
        factor_init(&work.s2[row], private_key + PRIVATE_S2(row), S_BITS, ETA);
        factor_init(&work.t0[row], private_key + PRIVATE_T0(row), T0_BITS, 1 << (D - 1));
    }
    hash_message(work.mu, private_key + PRIVATE_TR, message, message_size);
    hash_mask_seed(&work, private_key, random);
    for (unsigned kappa = 0;; kappa += L) {
        commit(&work, kappa);
        hash_commitment(&work, signature);
        challenge_init(&work.c, signature);
        if (write_response(&work, signature) && subtract_s2(&work) && make_hints(&work))
            break;
    }
    write_hints(&work, signature + SIGNATURE_HINTS);
    reveal(signature, MLDSA_SIGNATURE_SIZE);
    wipe_below();
    wipe(&work, sizeof work);
}
