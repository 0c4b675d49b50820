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

/* C cannot reach the copies that a compiler leaves in registers, or spills from them. */
static inline void wipe(void *bytes, size_t size)
{
    for (volatile uint8_t *byte = bytes; size; size--)
        *byte++ = 0;
}
