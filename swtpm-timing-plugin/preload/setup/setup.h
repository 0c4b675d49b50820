/*
 * Sets up a new TPM 2.0 before swtpm serves anyone, as a chip's maker would.
 *
 * swtpm_timing/launch/new_tpm.py writes the steps, one on each line, with their bytes in hex:
 *     run COMMAND        must succeed
 *     try COMMAND        may fail
 *     certify COMMAND CA_KEY INDEX SERIAL_OFFSET KEY_OFFSET KEY_SIZE DRAFT
 * `certify` runs a TPM2_CreatePrimary, completes the draft of that key's certificate, and writes it
 * to an NV index. The commands go straight to libtpms, so no stage of the plugin sees them.
 */
#pragma once

#include <libtpms/tpm_library.h>
#include <stdbool.h>

/* Reads the steps. With no path there are none, and the other functions change nothing. */
void setup_open(const char *path, bool is_under_swtpm_setup);

/* Goes between libtpms and swtpm's storage, so that a state is stored whole or not at all. */
void setup_attach(struct libtpms_callbacks *callbacks);

/*
 * Call these before libtpms starts, and after it has ended. The steps run only on a new TPM: before
 * its start or, under swtpm_setup, after that program's own work.
 */
void setup_before_start(void);
void setup_after_end(void);
