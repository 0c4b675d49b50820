/* What a TPM 2.0 command asks of a chip. Every trace has it, with or without a persona. */
#pragma once

#include "common/bytes.h"
#include "persona/persona.h"

/* More than any command can have, since each is listed once. */
#define MAX_NEEDS 64

struct need {
    enum kind kind;
    uint32_t id;
    uint32_t size;   /* of a limit: how much the command needs */
    uint16_t rc;     /* the answer of a chip that lacks it */
    bool is_evident; /* from the command's name or length, so that a trace need not repeat it */
};

/* swtpm_timing/pricing mirrors this structure. */
struct needs {
    bool has_hmac; /* a session protects the command and its response, so neither may be changed */
    bool is_audited;
    struct bytes sessions;
    struct bytes parameters; /* of a command that can need something; otherwise empty */
    size_t count;
    struct need list[MAX_NEEDS]; /* in the order in which a TPM comes upon them */
};

/* Any bytes at all are safe to pass. Reading ends where libtpms will find the command malformed. */
void needs_read(struct bytes request, struct needs *needs);

/* Returns the need that makes the chip refuse the command, or NULL. */
const struct need *needs_first_unmet(const struct needs *needs, const struct persona *persona);
