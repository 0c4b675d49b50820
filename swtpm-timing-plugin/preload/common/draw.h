/* Seeded chance without state: a draw is a hash of the seed, of two names and of an index. */
#pragma once

#include <stdint.h>

/* The finaliser of SplitMix64 (Steele, Lea and Flood, 2014). */
static inline uint64_t draw_mix(uint64_t value)
{
    value += 0x9e3779b97f4a7c15U;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
}

static inline uint64_t draw_mix_text(uint64_t value, const char *text)
{
    do
        value = draw_mix(value ^ (uint8_t)*text);
    while (*text++);
    return value;
}

static inline uint64_t draw_sequence(uint64_t seed, const char *name, const char *variant)
{
    return draw_mix_text(draw_mix_text(draw_mix(seed), name), variant);
}

/* Uniform from 0 up to, but not including, 1. */
static inline double draw_uniform(uint64_t sequence, uint64_t index)
{
    return (double)(draw_mix(sequence ^ draw_mix(index)) >> 11) * 0x1p-53;
}
