/* Run under Memcheck, which reports any branch or index that depends on the seed. */
#include <stdio.h>
#include <valgrind/memcheck.h>

#include "mldsa.h"

int main(int argc, char **argv)
{
    static uint8_t public_key[MLDSA_PUBLIC_SIZE];
    static uint8_t private_key[MLDSA_PRIVATE_SIZE];
    static uint8_t signature[MLDSA_SIGNATURE_SIZE];
    static uint8_t seed[MLDSA_SEED_SIZE];

    (void)VALGRIND_MAKE_MEM_UNDEFINED(seed, sizeof seed);
    mldsa_generate(public_key, private_key, seed);
    if (argc > 1 && private_key[MLDSA_PRIVATE_SIZE - 1]) /* shows that the check can fail */
        puts(argv[1]);
    for (uint8_t message = 0; message < 3; message++) {
        mldsa_sign(signature, private_key, &message, 1, seed);
        if (!mldsa_verify(public_key, sizeof public_key, &message, 1, signature, sizeof signature))
            return 1;
    }
    return 0;
}
