/* No branch and no index depends on a secret, unless `reveal` has said that it may. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef MLDSA_UNDER_MEMCHECK
#include <valgrind/memcheck.h>
#endif

/* A test calls secrets undefined, and Memcheck then reports each branch and index on them. */
static inline void reveal(const void *bytes, size_t size)
{
#ifdef MLDSA_UNDER_MEMCHECK
    VALGRIND_MAKE_MEM_DEFINED(bytes, size);
#endif
    (void)bytes;
    (void)size;
}

static inline uint32_t revealed(uint32_t value)
{
    reveal(&value, sizeof value);
    return value;
}

static inline void wipe(void *bytes, size_t size)
{
    for (volatile uint8_t *byte = bytes; size; size--)
        *byte++ = 0;
}

static inline void wipe_a_frame(void)
{
    uint8_t frame[640];

    wipe(frame, sizeof frame);
}

/*
 * Overwrites what the functions that have returned spilled from registers. That is the most that C
 * can do: it cannot reach the registers, nor know how deep those functions went.
 */
static inline void wipe_below(void)
{
    void (*volatile not_inlined)(void) = wipe_a_frame;

    not_inlined();
}
