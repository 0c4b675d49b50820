/*
 * What is kept in memory, and what is made again whenever it is needed. The three variants differ
 * in this file and in storage.c, and nowhere else.
 *
 * PLAIN      keeps the matrix A, and each vector in the form in which it is multiplied.
 * ON_DEMAND  makes each polynomial of A when it is needed, always in the same space (Rampazzo, de
 *            Meneses, Teixeira and Henriques).
 * SMALLEST   keeps no polynomial of A, leaves keys packed, draws the mask twice, and holds sums in
 *            24 bits (after Bos, Renes and Sprenkels, "Dilithium for Memory Constrained Devices").
 */
#pragma once

#include "bits.h"
#include "ring.h"
#include "sample.h"

#define PLAIN 1
#define ON_DEMAND 2
#define SMALLEST 3

#if VARIANT != PLAIN && VARIANT != ON_DEMAND && VARIANT != SMALLEST
#error "define VARIANT"
#endif

struct matrix {
    const uint8_t *rho;
#if VARIANT == PLAIN
    struct poly entries[K][L];
#elif VARIANT == ON_DEMAND
    struct poly entry;
#endif
};

/* One polynomial of a product of A and a vector. */
struct sum {
#if VARIANT == SMALLEST
    uint8_t packed[PACKED_SIZE(24)];
#else
    struct poly poly;
#endif
};

/* A polynomial of a key or a signature. Each coefficient is `top` less a packed number. */
struct factor {
    const uint8_t *packed;
    uint32_t bits;
    uint32_t top;
#if VARIANT != SMALLEST
    struct poly transformed;
#endif
};

/* One polynomial of y. */
struct mask {
#if VARIANT == SMALLEST
    const uint8_t *seed;
    unsigned nonce;
#else
    struct poly poly;
#endif
};

struct challenge {
    struct sparse sparse;
#if VARIANT != SMALLEST
    struct poly transformed;
#endif
};

static inline uint32_t sum_get(const struct sum *sum, unsigned index)
{
#if VARIANT == SMALLEST
    return unpack(sum->packed, index, 24);
#else
    return sum->poly.at[index];
#endif
}

static inline void sum_set(struct sum *sum, unsigned index, uint32_t value)
{
#if VARIANT == SMALLEST
    pack(sum->packed, index, 24, value);
#else
    sum->poly.at[index] = value;
#endif
}

/* Turns a sum back from the NTT's domain. */
void sum_finish(struct sum *sum, struct poly *scratch);

void matrix_init(struct matrix *matrix, const uint8_t *rho);

/* Adds the product of one entry and a polynomial in the NTT's domain. */
void matrix_add_product(struct sum *sum, struct matrix *matrix, unsigned row, unsigned column,
                        const struct poly *transformed);

/* Sets `sum` to one row of the matrix times a vector. */
void matrix_multiply_row(struct sum *sum, struct matrix *matrix, unsigned row,
                         const struct factor vector[L], struct poly *scratch);

void factor_init(struct factor *factor, const uint8_t *packed, uint32_t bits, uint32_t top);

void mask_init(struct mask *mask, const uint8_t *seed, unsigned nonce);
void mask_add(struct poly *sum, const struct mask *mask);

void challenge_init(struct challenge *challenge, const uint8_t hash[SHORT_HASH_SIZE]);

/* The factor's coefficients have at most 13 bits. */
void challenge_multiply(struct poly *product, const struct challenge *challenge,
                        const struct factor *factor);
