/* Under `exec`, nobody knows beforehand whether a swtpm will serve a VM, or under what. */
#pragma once

#include <stdint.h>

/* Returns SWTPM_TIMING_TCG_BUS_NS if the client is QEMU without KVM, and otherwise 0. */
int64_t bus_of_client_ns(void);
