/* Hands the commands that extensions claim to their runner, in place of libtpms. */
#pragma once

#include <stdbool.h>

#include "meter/wire.h"
#include "price/settings.h"

/* Reads the manifest that swtpm_timing/launch/extension_files.py wrote, if there is one. */
void extension_start(const char *manifest_path);

/* Whether the command is one that an extension adds, and not a stock one that it intercepts. */
bool extension_adds(struct bytes request);

/*
 * Returns the response, which is a TPM error if the extension gave none; or no data if
 * no extension claims the command. Call it while the meter is not running.
 */
struct bytes extension_run(const struct settings *settings, bool tpm2, struct bytes request);

/* Call after every command. Adds the name and the ops of an extension's command. */
void extension_finish(struct bytes request, struct work *work);
