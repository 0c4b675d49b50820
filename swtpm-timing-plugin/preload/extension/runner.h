/* Starts the process that runs the extensions, and exchanges messages with it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "meter/wire.h"

#define MESSAGE_PARTS 4

/* swtpm_timing/extension/runner.py says what each kind's parts are. */
struct message {
    enum {
        MESSAGE_RUN = 1,
        MESSAGE_RESULT,
        MESSAGE_CALL,
        MESSAGE_DONE,
        MESSAGE_FAILED,
        MESSAGE_ACCOUNT
    } kind;
    struct bytes parts[MESSAGE_PARTS];
};

/* Call before swtpm installs its seccomp filter. */
void runner_start(char *const *arguments);

/* Call before the TPM is initialised. */
void runner_tell_account(void);

/* Returns 0 if no runner was started. */
pid_t runner_pid(void);

/* Begins a command's exchange, which has a time limit. Returns why it cannot, or NULL. */
const char *runner_begin(void);

/* Each returns why it failed, or NULL. A message that was received lasts until the next is. */
const char *runner_send(const struct message *message);
const char *runner_receive(struct message *message);
