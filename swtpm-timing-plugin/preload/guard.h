#pragma once

#include <stdbool.h>

#include "wire.h"
#include "work.h"

/*
 * Call after meter_end(), for a command that libtpms ran. If the meter missed some of its work,
 * this says so in swtpm's log and returns true; the response must then be replaced by a failure.
 */
bool guard_objects(struct bytes request, const struct work *work);
