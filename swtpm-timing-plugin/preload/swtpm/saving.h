#pragma once

#include <stdbool.h>

void saving_open(void);

/* Readable while libvirt saves or migrates the VM. -1 if there is no save watcher. */
int saving_fd(void);

bool saving_is_under_way(void);

/* Call when a reply that was held back is about to leave. */
void saving_note_release(void);
