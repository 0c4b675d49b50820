/*
 * Extensions' state. It follows libtpms's permanent state in the one blob that
 * swtpm encrypts, stores and migrates. libtpms never sees it, so no command of a
 * guest's can.
 */
#pragma once

#include <libtpms/tpm_library.h>
#include <stdbool.h>

#include "meter/wire.h"

enum { STATE_PERSISTENT, STATE_VOLATILE, STATE_PART_COUNT };

/* Puts itself between libtpms and the two callbacks that load and store. */
void extension_state_attach(struct libtpms_callbacks *callbacks);

/* From now on, state that is found is removed. */
void extension_state_erase(void);

struct bytes extension_state(int part);

/* Stores both parts, unless they are the same as before. On failure nothing has changed. */
bool extension_state_commit(struct bytes persistent, struct bytes volatile_part);
