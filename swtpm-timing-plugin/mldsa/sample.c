#include "sample.h"

#include "bits.h"
#include "secrets.h"

static void begin(struct shake *stream, enum shake_rate rate, const uint8_t *seed, size_t size,
                  unsigned nonce)
{
    const uint8_t suffix[] = {(uint8_t)nonce, (uint8_t)(nonce >> 8)};

    shake_begin(stream, rate);
    shake_absorb(stream, seed, size);
    shake_absorb(stream, suffix, sizeof suffix);
    shake_pad(stream);
}

void matrix_entry_begin(struct shake *stream, const uint8_t *rho, unsigned row, unsigned column)
{
    begin(stream, SHAKE128, rho, SHORT_HASH_SIZE, row << 8 | column);
}

/* Algorithm 30. */
uint32_t matrix_entry_next(struct shake *stream)
{
    uint8_t bytes[3];

    do
        shake_squeeze(stream, bytes, sizeof bytes);
    while (unpack(bytes, 0, 23) >= Q);
    return unpack(bytes, 0, 23);
}

/* Algorithm 31. A half-byte that is rejected says nothing of those that are kept. */
void sample_secret(uint8_t *packed, const uint8_t seed[LONG_HASH_SIZE], unsigned nonce)
{
    struct shake stream;
    uint8_t byte = 0;

    begin(&stream, SHAKE256, seed, LONG_HASH_SIZE, nonce);
    for (unsigned count = 0, halves = 0; count < N; halves++) {
        if (halves % 2 == 0)
            shake_squeeze(&stream, &byte, 1);
        uint32_t half = unpack(&byte, halves % 2, 4);
        if (!revealed((half + 1) >> 4))
            pack(packed, count++, S_BITS, half - 5 * (half * 13 >> 6)); /* modulo 5 */
    }
    wipe(&stream, sizeof stream);
    wipe(&byte, 1);
}

/* Algorithm 34. */
void add_mask(struct poly *sum, const uint8_t seed[LONG_HASH_SIZE], unsigned nonce)
{
    struct shake stream;
    uint8_t four[4 * Z_BITS / 8];

    begin(&stream, SHAKE256, seed, LONG_HASH_SIZE, nonce);
    for (unsigned i = 0; i < N; i++) {
        if (i % 4 == 0)
            shake_squeeze(&stream, four, sizeof four);
        sum->at[i] = add(sum->at[i], subtract(GAMMA1, unpack(four, i % 4, Z_BITS)));
    }
    wipe(&stream, sizeof stream);
    wipe(four, sizeof four);
}

/* Algorithm 29. */
void sample_challenge(struct sparse *challenge, const uint8_t hash[SHORT_HASH_SIZE])
{
    struct shake stream;
    uint8_t byte = 0;

    shake_begin(&stream, SHAKE256);
    shake_absorb(&stream, hash, SHORT_HASH_SIZE);
    shake_pad(&stream);
    challenge->signs = 0;
    for (unsigned shift = 0; shift < 64; shift += 8) {
        shake_squeeze(&stream, &byte, 1);
        challenge->signs |= (uint64_t)byte << shift;
    }
    for (unsigned count = 0; count < TAU; count++) {
        uint8_t last = (uint8_t)(N - TAU + count);

        do
            shake_squeeze(&stream, &byte, 1);
        while (byte > last);
        for (unsigned earlier = 0; earlier < count; earlier++) {
            if (challenge->positions[earlier] == byte)
                challenge->positions[earlier] = last;
        }
        challenge->positions[count] = byte;
    }
    wipe(&stream, sizeof stream);
}

void hash_message(uint8_t *mu, const uint8_t *tr, const uint8_t *message, size_t size)
{
    static const uint8_t pure_and_no_context[] = {0, 0};
    struct shake hash;

    shake_begin(&hash, SHAKE256);
    shake_absorb(&hash, tr, LONG_HASH_SIZE);
    shake_absorb(&hash, pure_and_no_context, sizeof pure_and_no_context);
    shake_absorb(&hash, message, size);
    shake_finish(&hash, mu, LONG_HASH_SIZE);
}

void hash_public_key(uint8_t tr[LONG_HASH_SIZE], const uint8_t *public_key)
{
    struct shake hash;

    shake_begin(&hash, SHAKE256);
    shake_absorb(&hash, public_key, PUBLIC_T1(K));
    shake_finish(&hash, tr, LONG_HASH_SIZE);
}

void absorb_commitment(struct shake *hash, const struct poly *high)
{
    uint8_t four[4 * W1_BITS / 8];

    for (unsigned i = 0; i < N; i++) {
        pack(four, i % 4, W1_BITS, high->at[i]);
        if (i % 4 == 3)
            shake_absorb(hash, four, sizeof four);
    }
    wipe(four, sizeof four);
}
