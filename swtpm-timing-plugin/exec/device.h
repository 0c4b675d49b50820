/* A connection to a socket of swtpm_timing/machine/linux_devices.py stands for an open device. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static inline bool device_is_managed(const char *path)
{
    const char *name = strrchr(path, '/');

    return !name || strcmp(name, "/tpm0") != 0;
}

/*
 * Returns a descriptor, or -1 and errno. /dev/tpm0 has one opener, so its connection holds a name
 * that the kernel frees when it is closed.
 */
static inline int device_open(const char *path)
{
    struct sockaddr_un server = {.sun_family = AF_UNIX};
    struct sockaddr_un opener = {.sun_family = AF_UNIX};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int cause = 0;

    if (fd < 0)
        return -1;
    (void)snprintf(server.sun_path, sizeof server.sun_path, "%.107s", path);
    (void)snprintf(opener.sun_path + 1, sizeof opener.sun_path - 1, "%.106s", path);
    if (!device_is_managed(path) && bind(fd, (struct sockaddr *)&opener, sizeof opener) != 0)
        cause = EBUSY;
    else if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&server, sizeof server)) != 0)
        cause = ENODEV;
    else
        return fd;
    close(fd);
    errno = cause;
    return -1;
}
