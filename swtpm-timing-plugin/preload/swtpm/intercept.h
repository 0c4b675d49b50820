/* What every intercepted call needs: the function that it replaces, and who called it. */
#pragma once

#include <stdbool.h>

#include "common/export.h"

/* The next definition of a function, looked up once. The process ends if there is none. */
#define REAL(name)                                                                                 \
    (__extension__({                                                                               \
        static __typeof__(name) *real;                                                             \
        if (!real)                                                                                 \
            real = (__typeof__(name) *)intercept_next(#name);                                      \
        real;                                                                                      \
    }))

void *intercept_next(const char *name);

/* Finds libtpms among the loaded objects. Returns false if this program has none. */
bool intercept_find_libtpms(void);

/* Whether an address lies in libtpms's code or constants. */
bool intercept_in_libtpms(const void *address);

/* The same, or in the data that its file fills in. No byte of a guest's is ever there. */
bool intercept_in_libtpms_file(const void *address);
