/* Algorithm 6 of FIPS 204, a row of the matrix at a time. */
#include <string.h>

#include "mldsa.h"
#include "secrets.h"
#include "storage.h"

/* Writes rho, K, s1 and s2 into the private key. */
static void expand_seed(uint8_t *private_key, const uint8_t *seed)
{
    static const uint8_t dimensions[] = {K, L};
    uint8_t *secrets_seed = private_key + PRIVATE_TR; /* tr takes its place later */
    struct shake hash;

    shake_begin(&hash, SHAKE256);
    shake_absorb(&hash, seed, MLDSA_SEED_SIZE);
    shake_absorb(&hash, dimensions, sizeof dimensions);
    shake_pad(&hash);
    shake_squeeze(&hash, private_key, SHORT_HASH_SIZE);
    shake_squeeze(&hash, secrets_seed, LONG_HASH_SIZE);
    shake_squeeze(&hash, private_key + PRIVATE_K, SHORT_HASH_SIZE);
    wipe(&hash, sizeof hash);
    reveal(private_key, SHORT_HASH_SIZE);
    for (unsigned j = 0; j < L + K; j++)
        sample_secret(private_key + PRIVATE_S1(j), secrets_seed, j);
}

/* t = A s1 + s2. Its high bits go into the public key, and its low bits into the private one. */
static void write_t(uint8_t *public_key, uint8_t *private_key)
{
    const uint32_t half = 1 << (D - 1);
    struct {
        struct matrix matrix;
        struct factor s1[L];
        struct sum product;
        struct poly scratch;
    } work;

    matrix_init(&work.matrix, private_key);
    for (unsigned j = 0; j < L; j++)
        factor_init(&work.s1[j], private_key + PRIVATE_S1(j), S_BITS, ETA);
    for (unsigned row = 0; row < K; row++) {
        matrix_multiply_row(&work.product, &work.matrix, row, work.s1, &work.scratch);
        for (unsigned i = 0; i < N; i++) {
            uint32_t s2 = subtract(ETA, unpack(private_key + PRIVATE_S2(row), i, S_BITS));
            uint32_t t = add(sum_get(&work.product, i), s2);
            uint32_t t1 = (t + half - 1) >> D;

            pack(public_key + PUBLIC_T1(row), i, T1_BITS, t1);
            pack(private_key + PRIVATE_T0(row), i, T0_BITS, half - (t - (t1 << D)));
        }
    }
    wipe_below();
    wipe(&work, sizeof work);
}

void mldsa_generate(uint8_t public_key[MLDSA_PUBLIC_SIZE], uint8_t private_key[MLDSA_PRIVATE_SIZE],
                    const uint8_t seed[MLDSA_SEED_SIZE])
{
    expand_seed(private_key, seed);
    memcpy(public_key, private_key, SHORT_HASH_SIZE);
    write_t(public_key, private_key);
    reveal(public_key, MLDSA_PUBLIC_SIZE);
    hash_public_key(private_key + PRIVATE_TR, public_key);
    wipe_below();
}
