#include "shake.h"

#include <string.h>

#include "secrets.h"

#define ROUNDS 24

/* Algorithm 6 of FIPS 202. */
static const uint64_t round_constants[ROUNDS] = {
    0x0000000000000001, 0x0000000000008082, 0x800000000000808a, 0x8000000080008000,
    0x000000000000808b, 0x0000000080000001, 0x8000000080008081, 0x8000000000008009,
    0x000000000000008a, 0x0000000000000088, 0x0000000080008009, 0x000000008000000a,
    0x000000008000808b, 0x800000000000008b, 0x8000000000008089, 0x8000000000008003,
    0x8000000000008002, 0x8000000000000080, 0x000000000000800a, 0x800000008000000a,
    0x8000000080008081, 0x8000000000008080, 0x0000000080000001, 0x8000000080008008,
};

static uint64_t rotate(uint64_t lane, unsigned bits)
{
    return lane << bits % 64 | lane >> (64 - bits % 64) % 64;
}

/* The steps work in place. Unrolled, every index and rotation is a constant. */
static void theta(uint64_t *lanes)
{
    uint64_t parity[5];

#pragma GCC unroll 5
    for (int x = 0; x < 5; x++)
        parity[x] = lanes[x] ^ lanes[x + 5] ^ lanes[x + 10] ^ lanes[x + 15] ^ lanes[x + 20];
#pragma GCC unroll 25
    for (int i = 0; i < 25; i++)
        lanes[i] ^= parity[(i + 4) % 5] ^ rotate(parity[(i + 1) % 5], 1);
}

/* Both follow the same walk over the lanes. */
static void rho_and_pi(uint64_t *lanes)
{
    uint64_t carried = lanes[1];
    unsigned x = 1;
    unsigned y = 0;

#pragma GCC unroll 24
    for (unsigned t = 0; t < 24; t++) {
        unsigned next_y = (2 * x + 3 * y) % 5;

        x = y;
        y = next_y;
        uint64_t displaced = lanes[x + 5 * y];
        lanes[x + 5 * y] = rotate(carried, (t + 1) * (t + 2) / 2);
        carried = displaced;
    }
}

static void chi(uint64_t *lanes)
{
    for (uint64_t *plane = lanes; plane < lanes + 25; plane += 5) {
        const uint64_t old[5] = {plane[0], plane[1], plane[2], plane[3], plane[4]};

#pragma GCC unroll 5
        for (int x = 0; x < 5; x++)
            plane[x] = old[x] ^ (~old[(x + 1) % 5] & old[(x + 2) % 5]);
    }
}

static void permute(struct shake *shake)
{
    for (int round = 0; round < ROUNDS; round++) {
        theta(shake->lanes);
        rho_and_pi(shake->lanes);
        chi(shake->lanes);
        shake->lanes[0] ^= round_constants[round];
    }
    shake->position = 0;
}

static void add_byte(struct shake *shake, unsigned position, uint8_t byte)
{
    shake->lanes[position / 8] ^= (uint64_t)byte << position % 8 * 8;
}

void shake_begin(struct shake *shake, enum shake_rate rate)
{
    memset(shake, 0, sizeof *shake);
    shake->rate = rate;
}

void shake_absorb(struct shake *shake, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        add_byte(shake, shake->position++, bytes[i]);
        if (shake->position == shake->rate)
            permute(shake);
    }
}

void shake_pad(struct shake *shake)
{
    add_byte(shake, shake->position, 0x1f);
    add_byte(shake, shake->rate - 1, 0x80);
    shake->position = shake->rate;
}

void shake_squeeze(struct shake *shake, uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (shake->position == shake->rate)
            permute(shake);
        unsigned position = shake->position++;
        bytes[i] = (uint8_t)(shake->lanes[position / 8] >> position % 8 * 8);
    }
}

void shake_finish(struct shake *shake, uint8_t *bytes, size_t size)
{
    shake_pad(shake);
    shake_squeeze(shake, bytes, size);
    wipe(shake, sizeof *shake);
}
