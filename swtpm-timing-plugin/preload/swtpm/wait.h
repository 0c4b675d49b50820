#pragma once

#include <stdint.h>

/* Call before swtpm installs its seccomp filter. Its main loop will call `on_poll` every time. */
void wait_init(void (*on_poll)(void));

/* Returns when the command that swtpm has just read came in. Call it once for each. */
int64_t wait_arrival_ns(void);

/*
 * Waits until a time on CLOCK_MONOTONIC and returns NULL, or returns sooner with
 * the reason: "control", "closed", "save" or "signal".
 */
const char *wait_until(int64_t deadline_ns);

/* The same, but it also returns NULL as soon as a descriptor can be read. */
const char *wait_for_input(int fd, int64_t deadline_ns);

/* Returns the descriptor on which commands arrive, or -1. */
int wait_client_fd(void);
