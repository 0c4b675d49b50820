#pragma once

#include <stdbool.h>

#include "meter/wire.h"
#include "meter/work.h"

/*
 * Call after meter_end(), for a command that libtpms ran. If the meter missed some of its work,
 * this says so in swtpm's log and returns true; the response must then be replaced by a failure.
 */
bool guard_finds_missed_work(struct bytes request, const struct work *work);
