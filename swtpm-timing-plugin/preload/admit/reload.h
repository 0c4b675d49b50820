/* The file of compiled settings. Once a TPM runs, a file that is gone or damaged changes nothing.
 */
#pragma once

#include "price/price.h"

/* Reads the file at start-up. The process ends if it cannot be used. */
struct pricer *reload_first(void);

/* Returns a new pricer if the file now holds other settings that suit this TPM, or else NULL. */
struct pricer *reload_if_changed(enum tpm_version tpm_version);
