/*
 * Runs a program that finds our TPM's files where Linux has them, and cannot reach the host's.
 *
 *     supervisor [-t TREE] [-g GID] [-o OURS] [-c CLOSED] [-s SOCKET] [-p PORT] [-- PROGRAM...]
 *
 * calls.h explains the options, which may be repeated; -c names a file that nothing may open.
 * Without a program, it only finds out whether the kernel allows all that.
 *
 * There are three processes. The first passes signals on, and ends as the program does. Its child,
 * the supervisor, answers the system calls of the program, which is its own child. The supervisor
 * stays until the program's last daemon has ended, since no file could be opened without it.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/landlock.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "calls.h"

#ifndef SECCOMP_IOCTL_NOTIF_SET_FLAGS /* Linux 6.6 */
#define SECCOMP_IOCTL_NOTIF_SET_FLAGS SECCOMP_IOW(4, __u64)
#define SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP 1UL
#endif

#define FILE_RIGHTS (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE)
#define FOLDER_RIGHTS (FILE_RIGHTS | LANDLOCK_ACCESS_FS_REFER)

enum { FAILED = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };

static struct view view = {.tree = ""};
static struct paths closed;
static sigset_t callers_mask;

/* Landlock can only allow, so allow all that lies beside the way to each closed file. */
static void allow_all_else(int rules, const char *folder) /* NOLINT(misc-no-recursion) */
{
    DIR *entries = opendir(*folder ? folder : "/");

    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        char path[PATH_MAX];
        size_t size = (size_t)snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        bool is_closed = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
        bool is_on_the_way = false;
        struct stat facts;

        for (size_t i = 0; i < closed.count; i++) {
            is_closed |= strcmp(closed.list[i], path) == 0;
            is_on_the_way |=
                strncmp(closed.list[i], path, size) == 0 && closed.list[i][size] == '/';
        }
        if (is_closed || lstat(path, &facts) != 0 || S_ISLNK(facts.st_mode))
            continue;
        if (is_on_the_way) {
            allow_all_else(rules, path);
            continue;
        }
        struct landlock_path_beneath_attr rule = {
            S_ISDIR(facts.st_mode) ? FOLDER_RIGHTS : FILE_RIGHTS, open(path, O_PATH | O_NOFOLLOW)};
        (void)syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
        close(rule.parent_fd);
    }
    if (entries)
        closedir(entries);
}

/* Root needs no no_new_privs, which would stop set-user-ID programs. */
static bool may_try_again(void)
{
    return (errno == EACCES || errno == EPERM) && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
}

static void close_off(void)
{
    struct landlock_ruleset_attr handled = {.handled_access_fs = FOLDER_RIGHTS};
    int rules = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);

    if (rules >= 0)
        allow_all_else(rules, "");
    if (rules < 0 || (syscall(SYS_landlock_restrict_self, rules, 0) != 0 &&
                      (!may_try_again() || syscall(SYS_landlock_restrict_self, rules, 0) != 0)))
        err(FAILED, "Landlock of Linux 5.19 or later is not available");
    close(rules);
}

/* Sends a descriptor or, given -1, receives one. */
static int pass_descriptor(int channel, int fd)
{
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof fd)];
    } control = {.header = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    char byte = 0;
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};

    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    if ((fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0)) != 1)
        return -1;
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}

static _Noreturn void become_program(int channel, char **program)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (closed.count)
        close_off();
    int listener = calls_filter(&view);
    if (listener < 0 && may_try_again())
        listener = calls_filter(&view);
    if (listener < 0 || pass_descriptor(channel, listener) < 0)
        err(FAILED, "a seccomp listener of Linux 5.19 or later is not available");
    close(listener);
    if (!*program) /* Only a supervisor that can read this process's memory finds the file. */
        _exit(access("/swtpm-timing/..//supervisor", F_OK) == 0 ? 0 : FAILED);
    sigprocmask(SIG_SETMASK, &callers_mask, NULL);
    execvp(program[0], program);
    err(errno == ENOENT ? NOT_FOUND : CANNOT_RUN, "cannot run %s", program[0]);
}

static void close_all_but(int one, int other)
{
    for (int fd = 0; fd < one || fd < other; fd++) {
        if (fd != one && fd != other)
            close(fd);
    }
    close_range((unsigned)(one > other ? one : other) + 1, UINT_MAX, 0);
}

/* Passes the program's status on. Ends this process once it has no child left. */
static void reap(pid_t *program, int first)
{
    int status = 0;

    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG));) {
        if (ended < 0)
            _exit(0);
        if (ended == *program) {
            *program = 0;
            send(first, &status, sizeof status, MSG_NOSIGNAL);
        }
    }
}

/* `first` brings the signals for the program, and takes its status. */
static _Noreturn void supervise(int first, char **program)
{
    int channel[2];
    sigset_t children;

    /* Yama lets only an ancestor read a process's memory, so orphans must stay ours. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t child = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) ? -1 : fork();
    if (child < 0)
        err(FAILED, "cannot start the program");
    if (child == 0)
        become_program(channel[1], program);
    close(channel[1]);
    setsid();
    int listener = pass_descriptor(channel[0], -1);
    close_all_but(first, listener);
    (void)ioctl(listener, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP);

    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    struct pollfd events[] = {
        {listener, POLLIN, 0}, {first, POLLIN, 0}, {signalfd(-1, &children, 0), POLLIN, 0}};
    for (;;) {
        struct seccomp_notif request = {0};
        struct signalfd_siginfo unused;
        int number = SIGKILL;

        poll(events, 3, -1);
        if (events[0].revents & POLLIN && ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request) == 0)
            calls_answer(&view, listener, &request);
        else if (events[0].revents & POLLHUP)
            events[0].fd = -1;
        if (events[1].revents && read(first, &number, sizeof number) <= 0)
            events[1].fd = -1;
        if (events[1].revents && child)
            kill(child, number);
        if (events[2].revents && read(events[2].fd, &unused, sizeof unused) >= 0)
            reap(&child, first);
    }
}

static int end_as_program(int supervisor, const sigset_t *signals)
{
    struct pollfd events[] = {{supervisor, POLLIN, 0}, {signalfd(-1, signals, 0), POLLIN, 0}};
    struct signalfd_siginfo received;
    int status = W_EXITCODE(FAILED, 0);

    while (poll(events, 2, -1) < 0 || !events[0].revents) {
        /* The terminal has sent its signals to the program too. */
        if (events[1].revents && read(events[1].fd, &received, sizeof received) > 0 &&
            received.ssi_code != SI_KERNEL && received.ssi_signo != SIGCHLD)
            send(supervisor, &received.ssi_signo, sizeof(int), MSG_NOSIGNAL);
    }
    if (read(supervisor, &status, sizeof status) > 0 && WIFSIGNALED(status)) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        (void)signal(WTERMSIG(status), SIG_DFL);
        sigprocmask(SIG_UNBLOCK, signals, NULL);
        (void)raise(WTERMSIG(status));
    }
    return WEXITSTATUS(status);
}

static void add(struct paths *paths, const char *path)
{
    if (paths->count == MAX_PATHS || path[0] != '/')
        errx(FAILED, "at most %d paths of a kind can be given, each from the root", MAX_PATHS);
    paths->list[paths->count++] = path;
}

int main(int argc, char **argv)
{
    static const int passed_on[] = {SIGINT,  SIGQUIT, SIGHUP,  SIGTERM,
                                    SIGALRM, SIGUSR1, SIGUSR2, SIGCHLD};
    sigset_t signals;
    int channel[2];

    program_invocation_short_name = "swtpm-timing";
    for (int option; (option = getopt(argc, argv, "+t:g:o:c:s:p:")) != -1;) {
        if (option == 't')
            view.tree = optarg;
        else if (option == 'g')
            view.group = (gid_t)strtoul(optarg, NULL, 10);
        else if (option == 'p')
            view.port = (unsigned)strtoul(optarg, NULL, 10);
        else if (option == '?')
            return FAILED;
        else
            add(option == 'o' ? &view.ours : option == 'c' ? &closed : &view.sockets, optarg);
    }
    if (optind == argc) {
        view.tree = dirname(argv[0]);
        add(&view.ours, "/supervisor");
    }
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof passed_on / sizeof passed_on[0]; i++)
        sigaddset(&signals, passed_on[i]);
    (void)signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &callers_mask);
    pid_t supervisor = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) ? -1 : fork();
    if (supervisor < 0)
        err(FAILED, "cannot start the program");
    close(channel[supervisor != 0]);
    if (supervisor == 0)
        supervise(channel[1], argv + optind);
    return end_as_program(channel[0], &signals);
}
