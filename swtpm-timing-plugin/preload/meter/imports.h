#pragma once

/* Ends the process, naming the cause, unless the meter can see the work of the loaded libtpms. */
void imports_check(void);
