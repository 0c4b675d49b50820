#pragma once

/* Says why swtpm cannot be timed, and ends it. For start-up only: a running TPM is never ended. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
