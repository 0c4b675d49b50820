#include "swtpm/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_LINE_SIZE 4096

/* swtpm's own. No header declares it. */
extern int logprintf(int fd, const char *format, ...) __attribute__((weak));

void log_line(const char *format, ...)
{
    char line[MAX_LINE_SIZE];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    (logprintf ? logprintf : dprintf)(STDERR_FILENO, "swtpm-timing: %s\n", line);
}
