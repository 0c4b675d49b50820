/* The files that the plugin writes. No failure here may take a running TPM down. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Holds the longest header, and a line with every op in it. */
struct text {
    char data[8192];
    size_t size;
};

__attribute__((format(printf, 2, 3))) void text_append(struct text *text, const char *format, ...);

static inline void text_add_bytes(struct text *text, const char *bytes, size_t size)
{
    if (size < sizeof text->data - text->size) {
        memcpy(text->data + text->size, bytes, size);
        text->size += size;
    }
}

/* Adds value / 10^decimals. */
void text_add_decimal(struct text *text, uint64_t value, int decimals);

/*
 * Opens the file that an environment variable names, so that no write to it blocks. Returns -1 if
 * the variable is not set. At start-up only.
 */
int output_open(const char *variable, int flags);

/* Writes in place. A failure is ignored, since the next command writes again. */
void output_overwrite(int fd, const struct text *text, uint64_t offset);
