/*
 * usage: on-stack LIBRARY create|sign|verify BYTES
 *
 * Runs one operation on a stack of that size, above guard pages. It then fails if the stack still
 * holds more than traces: a polynomial that was not wiped would be more.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "mldsa.h"

#define GUARD_SIZE (256 << 10) /* larger than any frame, so that none can step over it */
#define ENTRY_SIZE 64          /* what makecontext and `run` itself put on the stack */
#define MOST_LEFT_BEHIND 400   /* return addresses, saved registers and public counters */

static __typeof__(mldsa_generate) *generate;
static __typeof__(mldsa_sign) *sign;
static __typeof__(mldsa_verify) *verify;

static const uint8_t seed[MLDSA_SEED_SIZE] = "a seed that must not be left";
static uint8_t public_key[MLDSA_PUBLIC_SIZE];
static uint8_t private_key[MLDSA_PRIVATE_SIZE];
static uint8_t signature[MLDSA_SIGNATURE_SIZE];
static char operation;
static bool is_verified;

static void run(void)
{
    if (operation == 'c')
        generate(public_key, private_key, seed);
    else if (operation == 's')
        sign(signature, private_key, seed, 1, seed);
    else
        is_verified = verify(public_key, sizeof public_key, seed, 1, signature, sizeof signature);
}

static bool is_wiped(const uint8_t *stack, size_t size)
{
    const uint8_t *key_for_masks = private_key + 32;
    size_t left = 0;

    for (size_t i = 0; i < size; i++)
        left += stack[i] != 0;
    return left <= MOST_LEFT_BEHIND && !memmem(stack, size, seed, 16) &&
           !memmem(stack, size, key_for_masks, 16);
}

int main(int argc, char **argv)
{
    void *library = argc == 4 ? dlopen(argv[1], RTLD_NOW) : NULL;
    ucontext_t ours;
    ucontext_t small;

    if (!library)
        return 2;
    *(void **)&generate = dlsym(library, "mldsa_generate");
    *(void **)&sign = dlsym(library, "mldsa_sign");
    *(void **)&verify = dlsym(library, "mldsa_verify");
    for (const char *step = "cs"; *step; step++) {
        operation = *step;
        run();
    }
    size_t size = strtoul(argv[3], NULL, 10) + ENTRY_SIZE;
    uint8_t *guard = mmap(NULL, GUARD_SIZE + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *stack = guard + GUARD_SIZE;
    if (mprotect(stack, size, PROT_READ | PROT_WRITE) != 0 || getcontext(&small) != 0)
        return 2;
    small.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    small.uc_link = &ours;
    operation = argv[2][0];
    makecontext(&small, run, 0);
    if (swapcontext(&ours, &small) != 0)
        return 2;
    if (operation != 'v' && !is_wiped(stack, size))
        return 3;
    operation = 'v';
    run();
    return !is_verified;
}
