#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "meter/work.h"

/* A code that this version of the TPM does not define is spelt in hex: "TPM2_0x20000001". */
void command_name(bool tpm2, uint32_t code, char name[NAME_SIZE]);

/* Lists the known names; NULL past the last. */
const char *command_name_at(size_t index);
