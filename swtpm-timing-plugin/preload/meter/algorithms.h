/* The TCG's registry of algorithms and curves, under the names that tpm2-tools has for them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Each returns NULL for a number that it does not know. */
const char *algorithm_name(uint32_t id);
const char *curve_name(uint32_t id);

/* The name again, if it is one of those that a command's variant shows. */
const char *algorithm_in_variant(uint32_t id);

/* Returns 0 unless the algorithm is a hash. */
size_t digest_size(uint32_t id);
