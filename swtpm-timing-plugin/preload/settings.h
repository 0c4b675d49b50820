#pragma once

#include <stdbool.h>

#include "price.h"

/* Reads the table at start-up. The process ends if it cannot be used. */
struct pricer *settings_load(const char *path);

/* Returns a new pricer if the file has been replaced by a whole table for this TPM, or else NULL.
 */
struct pricer *settings_reload(enum tpm_version tpm_version);

bool settings_fit(const struct pricer *pricer, enum tpm_version tpm_version);
