#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "meter/wire.h"

static inline void require(bool holds)
{
    if (!holds)
        abort();
}

/* The input is pieces, each after two bytes of size: a state blob, a request, and the runner's. */
void fuzz_extension(bool tpm2, bool migrated, struct bytes input);

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:"

/* What libtpms's stand-in answers while `fuzz_persona` runs. */
extern struct bytes libtpms_response;

void fuzz_persona(struct bytes input);
