#pragma once

#include <stdint.h>

#include "meter/wire.h"

/* Returns a number, never 0, that is the same whenever this process sees the same primary key. */
uint32_t primary_id(uint32_t hierarchy, struct bytes template);
