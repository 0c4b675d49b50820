/* What swtpm tells libtpms before it serves anyone: the TPM's version, and how to store state. */
#pragma once

#include <libtpms/tpm_library.h>
#include <stdbool.h>

#include "price/settings.h"

enum tpm_version swtpm_version(void);
bool swtpm_is_tpm2(void);

/* Gives libtpms swtpm's callbacks, with the meter and the extensions' state in between. */
TPM_RESULT swtpm_register_callbacks(const struct libtpms_callbacks *callbacks);
