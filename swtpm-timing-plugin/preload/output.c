#include "output.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "refuse.h"

void text_append(struct text *text, const char *format, ...)
{
    size_t room = sizeof text->data - text->size;
    va_list arguments;

    va_start(arguments, format);
    int size = vsnprintf(text->data + text->size, room, format, arguments);
    va_end(arguments);
    if (size > 0 && (size_t)size < room)
        text->size += (size_t)size;
}

int output_open(const char *variable, int flags)
{
    const char *path = getenv(variable);

    if (!path)
        return -1;
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0600);
    if (fd < 0)
        refuse("cannot write %s: %s", path, strerror(errno));
    /* A limit on the size of files is one more way for a write to fail. */
    (void)signal(SIGXFSZ, SIG_IGN);
    return fd;
}

void output_overwrite(int fd, const struct text *text, uint64_t offset)
{
    ssize_t ignored = pwrite(fd, text->data, text->size, (off_t)offset);

    (void)ignored;
}
