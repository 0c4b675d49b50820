#include "storage.h"

#include <string.h>

static void unpack_and_transform(struct poly *poly, const struct factor *factor)
{
    for (unsigned i = 0; i < N; i++)
        poly->at[i] = subtract(factor->top, unpack(factor->packed, i, factor->bits));
    ntt(poly);
}

void sum_finish(struct sum *sum, struct poly *scratch)
{
    for (unsigned i = 0; i < N; i++)
        scratch->at[i] = sum_get(sum, i);
    inverse_ntt(scratch);
    for (unsigned i = 0; i < N; i++)
        sum_set(sum, i, scratch->at[i]);
}

#if VARIANT == SMALLEST

void matrix_init(struct matrix *matrix, const uint8_t *rho)
{
    matrix->rho = rho;
}

void matrix_add_product(struct sum *sum, struct matrix *matrix, unsigned row, unsigned column,
                        const struct poly *transformed)
{
    struct shake stream;

    matrix_entry_begin(&stream, matrix->rho, row, column);
    for (unsigned i = 0; i < N; i++)
        sum_set(sum, i,
                add(sum_get(sum, i), multiply(matrix_entry_next(&stream), transformed->at[i])));
}

static const struct poly *transformed(const struct factor *factor, struct poly *scratch)
{
    unpack_and_transform(scratch, factor);
    return scratch;
}

void mask_init(struct mask *mask, const uint8_t *seed, unsigned nonce)
{
    *mask = (struct mask){seed, nonce};
}

void mask_add(struct poly *sum, const struct mask *mask)
{
    add_mask(sum, mask->seed, mask->nonce);
}

void challenge_init(struct challenge *challenge, const uint8_t hash[SHORT_HASH_SIZE])
{
    sample_challenge(&challenge->sparse, hash);
}

/* With so few terms in the challenge, schoolbook multiplication needs no second polynomial. */
void challenge_multiply(struct poly *product, const struct challenge *challenge,
                        const struct factor *factor)
{
    memset(product, 0, sizeof *product);
    for (unsigned i = 0; i < N; i++) {
        uint32_t value = factor->top - unpack(factor->packed, i, factor->bits);

        for (unsigned term = 0; term < TAU; term++) {
            unsigned power = i + challenge->sparse.positions[term];
            uint32_t is_negative = (power / N ^ (uint32_t)(challenge->sparse.signs >> term)) & 1;

            product->at[power % N] += value * (1 - 2 * is_negative);
        }
    }
    for (unsigned i = 0; i < N; i++)
        product->at[i] = lift(product->at[i]);
}

#else

static void sample_entry(struct poly *entry, const uint8_t *rho, unsigned row, unsigned column)
{
    struct shake stream;

    matrix_entry_begin(&stream, rho, row, column);
    for (unsigned i = 0; i < N; i++)
        entry->at[i] = matrix_entry_next(&stream);
}

void matrix_init(struct matrix *matrix, const uint8_t *rho)
{
    matrix->rho = rho;
#if VARIANT == PLAIN
    for (unsigned row = 0; row < K; row++) {
        for (unsigned column = 0; column < L; column++)
            sample_entry(&matrix->entries[row][column], rho, row, column);
    }
#endif
}

void matrix_add_product(struct sum *sum, struct matrix *matrix, unsigned row, unsigned column,
                        const struct poly *transformed)
{
#if VARIANT == PLAIN
    const struct poly *entry = &matrix->entries[row][column];
#else
    struct poly *entry = &matrix->entry;

    sample_entry(entry, matrix->rho, row, column);
#endif
    for (unsigned i = 0; i < N; i++)
        sum_set(sum, i, add(sum_get(sum, i), multiply(entry->at[i], transformed->at[i])));
}

static const struct poly *transformed(const struct factor *factor, struct poly *scratch)
{
    (void)scratch;
    return &factor->transformed;
}

void mask_init(struct mask *mask, const uint8_t *seed, unsigned nonce)
{
    memset(mask, 0, sizeof *mask);
    add_mask(&mask->poly, seed, nonce);
}

void mask_add(struct poly *sum, const struct mask *mask)
{
    for (unsigned i = 0; i < N; i++)
        sum->at[i] = add(sum->at[i], mask->poly.at[i]);
}

void challenge_init(struct challenge *challenge, const uint8_t hash[SHORT_HASH_SIZE])
{
    const struct sparse *sparse = &challenge->sparse;

    sample_challenge(&challenge->sparse, hash);
    memset(&challenge->transformed, 0, sizeof challenge->transformed);
    for (unsigned term = 0; term < TAU; term++)
        challenge->transformed.at[sparse->positions[term]] = sparse->signs >> term & 1 ? Q - 1 : 1;
    ntt(&challenge->transformed);
}

void challenge_multiply(struct poly *product, const struct challenge *challenge,
                        const struct factor *factor)
{
    for (unsigned i = 0; i < N; i++)
        product->at[i] = multiply(challenge->transformed.at[i], factor->transformed.at[i]);
    inverse_ntt(product);
}

#endif

void factor_init(struct factor *factor, const uint8_t *packed, uint32_t bits, uint32_t top)
{
    factor->packed = packed;
    factor->bits = bits;
    factor->top = top;
#if VARIANT != SMALLEST
    unpack_and_transform(&factor->transformed, factor);
#endif
}

void matrix_multiply_row(struct sum *sum, struct matrix *matrix, unsigned row,
                         const struct factor vector[L], struct poly *scratch)
{
    memset(sum, 0, sizeof *sum);
    for (unsigned column = 0; column < L; column++)
        matrix_add_product(sum, matrix, row, column, transformed(&vector[column], scratch));
    sum_finish(sum, scratch);
}
