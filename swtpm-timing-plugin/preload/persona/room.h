/* What a command needs of a chip's room, which depends on what the TPM holds already. */
#pragma once

#include "persona/needs.h"

/* Adds those needs. It asks libtpms, so call it while the meter is not running. */
void room_add_needs(struct bytes request, struct needs *needs);

/* Follows the saved sessions. Those of before a restore or a migration are not known. */
void room_note(struct bytes request, struct bytes response);

/* Returns one of libtpms's properties, or 0. */
uint32_t room_stock_property(uint32_t id);
