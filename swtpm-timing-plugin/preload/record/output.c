#include "record/output.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "swtpm/refuse.h"

/* How far the reader of a pipe may fall behind: the most that Linux gives an ordinary user. */
#define PIPE_BYTES (1 << 20)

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

void text_add_decimal(struct text *text, uint64_t value, int decimals)
{
    char digits[24];
    char *start = digits + sizeof digits;

    do {
        *--start = (char)('0' + value % 10);
        value /= 10;
        if (--decimals == 0)
            *--start = '.';
    } while (value || decimals >= 0);
    text_add_bytes(text, start, (size_t)(digits + sizeof digits - start));
}

int output_open(const char *variable, int flags)
{
    const char *path = getenv(variable);

    if (!path)
        return -1;
    flags |= O_CREAT | O_CLOEXEC | O_NONBLOCK;
    int fd = open(path, O_WRONLY | flags, 0600);
    if (fd < 0 && errno == ENXIO) /* a FIFO that has no reader yet */
        fd = open(path, O_RDWR | flags, 0600);
    if (fd < 0)
        refuse("cannot write %s: %s", path, strerror(errno));
    (void)fcntl(fd, F_SETPIPE_SZ, PIPE_BYTES); /* fails unless it is a pipe */
    /* A limit on file sizes and a closed pipe must only make the write fail. */
    (void)signal(SIGXFSZ, SIG_IGN);
    (void)signal(SIGPIPE, SIG_IGN);
    return fd;
}

void output_overwrite(int fd, const struct text *text, uint64_t offset)
{
    ssize_t ignored = pwrite(fd, text->data, text->size, (off_t)offset);

    (void)ignored;
}
