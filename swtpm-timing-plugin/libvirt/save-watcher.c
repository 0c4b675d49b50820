/*
 * usage: save-watcher VM_FOLDER SWTPM_PID STATUS_FILE
 *
 * Tells a timed VM's plugin while libvirt saves or migrates the VM, by keeping a byte in a FIFO
 * (see saving.c in the plugin). libvirt has neither a hook nor an event for the start of such a
 * job, but it records the job in the VM's status file before it tells QEMU anything.
 *
 * The hook starts one of these for each timed VM, and it ends with that VM's swtpm. It keeps the
 * hook's uid, because only that may read the status file, but it gives up every capability.
 */
#include <err.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/capability.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EVENT_BYTES 4096

static bool starts_with(const char *line, const char *prefix)
{
    return strncmp(line, prefix, strlen(prefix)) == 0;
}

/*
 * Returns whether the TPM must hold no reply now. A TIS loses nothing in a live migration, so it
 * stays timed until the VM is paused. libvirt's own elements come before the domain's XML, each on
 * a line of its own.
 */
static bool is_saving(const char *status_file, bool is_crb)
{
    FILE *file = fopen(status_file, "re");
    char *line = NULL;
    size_t capacity = 0;
    bool is_paused = false;
    bool has_job = false;

    if (!file)
        return false;
    while (getline(&line, &capacity, file) > 0 && !starts_with(line, "  <domain ")) {
        if (starts_with(line, "<domstatus "))
            is_paused = strstr(line, " state='paused'");
        if (starts_with(line, "  <job "))
            has_job = strstr(line, " async='save'") || strstr(line, " async='snapshot'") ||
                      strstr(line, " async='migration out'");
    }
    free(line);
    (void)fclose(file);
    return has_job && (is_crb || is_paused);
}

static int require(long result, const char *action, const char *subject)
{
    if (result < 0)
        err(EXIT_FAILURE, "cannot %s %s", action, subject);
    return (int)result;
}

/* libvirt replaces a status file by renaming. */
static int watch(const char *status_file)
{
    char *folder = strdup(status_file);
    int changes = inotify_init1(IN_CLOEXEC);

    if (!folder || changes < 0 || inotify_add_watch(changes, dirname(folder), IN_MOVED_TO) < 0)
        err(EXIT_FAILURE, "cannot watch %s (the limits are in /proc/sys/fs/inotify)", status_file);
    free(folder);
    return changes;
}

static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};

    require(prctl(PR_SET_NO_NEW_PRIVS, 1UL, 0UL, 0UL, 0UL), "give up", "privileges");
    require(syscall(SYS_capset, &header, none), "give up", "capabilities");
}

/* libvirt waits until the hook's output is closed. Only the child returns. */
static void detach(int pid_file)
{
    int null = require(open("/dev/null", O_RDWR | O_CLOEXEC), "open", "/dev/null");
    pid_t child = require(fork(), "start", "a process");

    if (child) {
        require(dprintf(pid_file, "%ld\n", (long)child), "write", "its process id");
        _exit(EXIT_SUCCESS);
    }
    setsid();
    close(pid_file);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(null, fd);
    close(null);
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(EXIT_FAILURE, "this is a part of swtpm-timing's libvirt hook, and cannot run alone");
    const char *status_file = argv[3];

    umask(S_IWGRP | S_IWOTH);
    require(chdir(argv[1]), "enter", argv[1]);
    bool is_crb = access("crb", F_OK) == 0;
    int fifo = require(open("saving", O_RDWR | O_NONBLOCK), "open", "the FIFO `saving`");
    int pid_file = require(creat("watcher", 0644), "create", "the file `watcher`");
    int swtpm = require(syscall(SYS_pidfd_open, strtol(argv[2], NULL, 10), 0), "find", "swtpm");
    struct pollfd events[] = {{swtpm, POLLIN, 0}, {watch(status_file), POLLIN, 0}};
    require(chdir("/"), "enter", "/");
    drop_capabilities();
    detach(pid_file);

    bool told = false;
    while (poll(events, 2, -1) < 0 || !events[0].revents) {
        char ignored[EVENT_BYTES];

        if (events[1].revents && read(events[1].fd, ignored, sizeof ignored) < 0)
            return EXIT_FAILURE;
        bool saving = is_saving(status_file, is_crb);
        if (saving != told && (saving ? write(fifo, "!", 1) : read(fifo, ignored, 1)) == 1)
            told = saving;
    }
    return EXIT_SUCCESS;
}
