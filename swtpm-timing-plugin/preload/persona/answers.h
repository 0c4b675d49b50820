/* Makes the commands that tell what a TPM has answer as the persona's chip would. */
#pragma once

#include "persona/needs.h"
#include "swtpm/exchange.h"

/* Runs the command in libtpms. The response never grows, so it is changed where it lies. */
void answer_as(const struct persona *persona, const struct needs *needs, struct exchange *exchange);

/* Returns the code with which the chip refuses a command. */
uint32_t answer_refusal(const struct persona *persona, struct bytes request,
                        const struct need *unmet);
