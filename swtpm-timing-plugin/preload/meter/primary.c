/*
 * Tells primary keys apart without revealing what they are derived from.
 *
 * A template may hold a secret: programs put a PIN in `unique`. The key's number goes into the
 * trace and selects its sampled time, so a digest of the template would let anyone test guesses.
 * Instead, keys with the same hierarchy, type, name algorithm and attributes are numbered in the
 * order in which they first appear. The digests by which they are recognised stay in memory.
 */
#include "meter/primary.h"

#include <openssl/sha.h>
#include <string.h>

#include "common/draw.h"

/* The type, nameAlg and objectAttributes of a TPMT_PUBLIC. */
#define KIND_SIZE 8

/* Beyond this many keys the oldest is forgotten, and gets a new number if it comes again. */
#define MAX_KEYS 65536

static struct key {
    uint64_t digest;
    uint32_t kind;
    uint32_t id;
} keys[MAX_KEYS];
static uint64_t key_count;

static uint32_t kind_of(uint32_t hierarchy, struct bytes template)
{
    uint64_t kind = draw_mix(hierarchy);

    for (size_t i = 0; i < KIND_SIZE && i < template.size; i++)
        kind = draw_mix(kind ^ template.data[i]);
    return (uint32_t)kind | 1;
}

static uint64_t digest_of(struct bytes template)
{
    uint8_t digest[SHA256_DIGEST_LENGTH];
    uint64_t start = 0;
    SHA256_CTX context;

    SHA256_Init(&context);
    SHA256_Update(&context, template.data, template.size);
    SHA256_Final(digest, &context);
    memcpy(&start, digest, sizeof start);
    return start;
}

uint32_t primary_id(uint32_t hierarchy, struct bytes template)
{
    uint32_t kind = kind_of(hierarchy, template);
    struct key fresh = {digest_of(template), kind, kind};

    for (uint64_t n = key_count > MAX_KEYS ? key_count - MAX_KEYS : 0; n < key_count; n++) {
        const struct key *known = &keys[n % MAX_KEYS];

        if (known->kind != kind)
            continue;
        if (known->digest == fresh.digest)
            return known->id;
        fresh.id = known->id + 2; /* stays odd, and so never 0 */
    }
    keys[key_count++ % MAX_KEYS] = fresh;
    return fresh.id;
}
