/* Reads a TPM's messages, which are big-endian. No call reads past the end. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Every message begins with a tag, its size, and a command code or a response code. */
enum { SIZE_OFFSET = 2, CODE_OFFSET = 6, HEADER_SIZE = 10 };

struct bytes {
    const uint8_t *data;
    size_t size;
};

/* Takes bytes off the front. If there are too few, it takes all and returns none. */
struct bytes take(struct bytes *from, size_t size);
uint32_t take_number(struct bytes *from, size_t size);
struct bytes take_sized(struct bytes *from, size_t size_of_size);

uint32_t number_at(struct bytes message, size_t offset, size_t size);
void put_number(uint8_t *place, size_t size, uint32_t value);
