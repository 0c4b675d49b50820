/* Arithmetic modulo Q and X^256 + 1, without branches. Every number is from 0 to Q - 1. */
#pragma once

#include <stdint.h>

#include "parameters.h"

struct poly {
    uint32_t at[N];
};

/* Makes a number from -Q to Q - 1, in two's complement, positive. */
static inline uint32_t lift(uint32_t value)
{
    return value + (Q & (0 - (value >> 31)));
}

static inline uint32_t add(uint32_t a, uint32_t b)
{
    return lift(a + b - Q);
}

static inline uint32_t subtract(uint32_t a, uint32_t b)
{
    return lift(a - b);
}

/* Montgomery's product: a * b / 2^32. The constant is -1 / Q modulo 2^32. */
static inline uint32_t multiply(uint32_t a, uint32_t b)
{
    uint64_t product = (uint64_t)a * b;
    uint32_t multiple = (uint32_t)product * UINT32_C(4236238847);

    return lift((uint32_t)((product + (uint64_t)multiple * Q) >> 32) - Q);
}

#define MONTGOMERY(value) ((uint32_t)(((uint64_t)(value) << 32) % Q))

/* Returns 1 if the number's distance from 0 is `bound` or more, and otherwise 0. */
static inline uint32_t reaches(uint32_t value, uint32_t bound)
{
    return ((bound - 1 - value) & (value - (Q - bound) - 1)) >> 31;
}

#define HIGH_VALUES ((Q - 1) / (2 * GAMMA2))

/* Algorithm 37. A division could take a time that depends on the number, so it multiplies. */
static inline uint32_t high_bits(uint32_t value)
{
    const uint64_t reciprocal = (UINT64_C(1) << 47) / GAMMA2 + 1;
    uint32_t high = (uint32_t)((value + GAMMA2 - 1) * reciprocal >> 48);

    return high & (0 - ((high - HIGH_VALUES) >> 31));
}

/* Algorithm 38. */
static inline uint32_t low_bits(uint32_t value)
{
    return subtract(value, high_bits(value) * 2 * GAMMA2);
}

void ntt(struct poly *poly);

/* It also multiplies by 2^32, which makes up for the one `multiply` that always comes before. */
void inverse_ntt(struct poly *poly);
