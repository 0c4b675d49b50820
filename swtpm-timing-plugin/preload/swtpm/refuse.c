#include "swtpm/refuse.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define EXIT_BAD_INPUT 2

void refuse(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    dprintf(STDERR_FILENO, "swtpm-timing: ");
    vdprintf(STDERR_FILENO, format, arguments);
    dprintf(STDERR_FILENO, "\n");
    va_end(arguments);
    _exit(EXIT_BAD_INPUT);
}
