/* Numbers of up to 24 bits, packed end to end with the low bits first. */
#pragma once

#include <stdint.h>

static inline uint32_t unpack(const uint8_t *bytes, unsigned index, unsigned bits)
{
    unsigned shift = index * bits % 8;
    uint32_t value = 0;

    bytes += index * bits / 8;
    for (unsigned done = 0; done < shift + bits; done += 8)
        value |= (uint32_t)*bytes++ << done;
    return value >> shift & ((UINT32_C(1) << bits) - 1);
}

/* It clears the rest of its last byte, so pack in order unless `bits` is a multiple of 8. */
static inline void pack(uint8_t *bytes, unsigned index, unsigned bits, uint32_t value)
{
    unsigned shift = index * bits % 8;

    bytes += index * bits / 8;
    if (shift)
        value = value << shift | (*bytes & ((1U << shift) - 1));
    for (unsigned done = 0; done < shift + bits; done += 8)
        *bytes++ = (uint8_t)(value >> done);
}
