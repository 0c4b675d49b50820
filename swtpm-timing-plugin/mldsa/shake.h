/* SHAKE128 and SHAKE256 (FIPS 202). They have no buffer: bytes go straight through the state. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum shake_rate { SHAKE128 = 168, SHAKE256 = 136 };

struct shake {
    uint64_t lanes[25];
    unsigned rate;
    unsigned position;
};

void shake_begin(struct shake *shake, enum shake_rate rate);
void shake_absorb(struct shake *shake, const uint8_t *bytes, size_t size);

/* Call once, between absorbing and squeezing. */
void shake_pad(struct shake *shake);
void shake_squeeze(struct shake *shake, uint8_t *bytes, size_t size);

/* Pads, squeezes and wipes. */
void shake_finish(struct shake *shake, uint8_t *bytes, size_t size);
