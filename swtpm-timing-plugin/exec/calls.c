#include "calls.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <netinet/in.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <unistd.h>

#include "device.h"

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#else
#define ARCHITECTURE 0
#endif

#define PAGE 4096
#define MAX_LISTERS 64
#define NONE (-1)
/* Beside a call's result or a negative errno, a handler may return these. */
#define GO_ON LONG_MIN
#define ANSWERED (LONG_MIN + 1)

struct call {
    const struct view *view;
    int listener;
    const struct seccomp_notif *request;
    const __u64 *rest; /* the arguments after the path */
    char file[2 * PATH_MAX];
};

static ssize_t copy(const struct call *call, bool out, uint64_t address, void *data, size_t size)
{
    struct iovec ours = {data, size};
    struct iovec theirs = {(void *)(uintptr_t)address, size}; /* NOLINT: not our address */
    pid_t pid = (pid_t)call->request->pid;

    if (!out)
        return process_vm_readv(pid, &ours, 1, &theirs, 1, 0);
    if (ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->request->id) != 0)
        return -1;
    return process_vm_writev(pid, &ours, 1, &theirs, 1, 0);
}

static long give(const struct call *call, uint64_t address, void *data, size_t size, long result)
{
    return copy(call, true, address, data, size) == (ssize_t)size ? result : -EFAULT;
}

static bool read_path(const struct call *call, uint64_t address, char path[PATH_MAX])
{
    for (size_t size = 0; size < PATH_MAX;) {
        size_t part = PAGE - (address + size) % PAGE;

        part = part > 256 ? 256 : part;
        part = part > PATH_MAX - size ? PATH_MAX - size : part;
        if (copy(call, false, address + size, path + size, part) != (ssize_t)part)
            return false;
        if (memchr(path + size, '\0', part))
            return true;
        size += part;
    }
    return false;
}

static bool folder_of(const struct call *call, int descriptor, char folder[PATH_MAX])
{
    char link[64];

    if (descriptor == AT_FDCWD)
        (void)snprintf(link, sizeof link, "/proc/%u/cwd", call->request->pid);
    else
        (void)snprintf(link, sizeof link, "/proc/%u/fd/%d", call->request->pid, descriptor);
    ssize_t size = readlink(link, folder, PATH_MAX - 1);
    folder[size < 0 ? 0 : size] = '\0';
    return folder[0] == '/';
}

/* Appends a path to a folder, without its `.` and `..`. No link is followed. */
static void append_path(char whole[2 * PATH_MAX], char *path)
{
    size_t size = strlen(whole) > 1 ? strlen(whole) : 0;

    for (const char *part; (part = strsep(&path, "/"));) {
        if (strcmp(part, "..") == 0) {
            while (size && whole[--size] != '/')
                continue;
        } else if (*part && strcmp(part, ".") != 0) {
            size += (size_t)sprintf(whole + size, "/%s", part);
        }
    }
    whole[size] = '\0';
}

/* Sets `file` if the path is one of ours. */
static bool redirect(struct call *call, int folder, char *path)
{
    const struct paths *ours = &call->view->ours;
    char whole[2 * PATH_MAX] = "";
    bool may_match = false;

    for (size_t i = 0; i < ours->count && !may_match; i++)
        may_match = strstr(path, strrchr(ours->list[i], '/') + 1);
    if (!may_match || (path[0] != '/' && !folder_of(call, folder, whole)))
        return false;
    append_path(whole, path);
    for (size_t i = 0; i < ours->count; i++) {
        size_t size = strlen(ours->list[i]);

        if (strncmp(whole, ours->list[i], size) == 0 && (!whole[size] || whole[size] == '/'))
            return snprintf(call->file, sizeof call->file, "%s%s", call->view->tree, whole) > 0;
    }
    return false;
}

static long open_with(struct call *call, int flags)
{
    struct stat facts;
    bool is_device = stat(call->file, &facts) == 0 && S_ISSOCK(facts.st_mode);

    if (is_device && flags & O_DIRECTORY)
        return -ENOTDIR;
    if (!is_device && flags & O_ACCMODE && strstr(call->file + strlen(call->view->tree), "/sys/"))
        return -EACCES;
    /* The kernel cannot hand over a descriptor that has O_PATH. */
    int fd = is_device ? device_open(call->file)
                       : open(call->file, flags & O_PATH ? O_RDONLY : flags, 0600);
    if (fd < 0)
        return -errno;
    (void)fcntl(fd, F_SETFL, flags & (O_NONBLOCK | O_APPEND));
    struct seccomp_notif_addfd addition = {call->request->id, SECCOMP_ADDFD_FLAG_SEND, (__u32)fd, 0,
                                           (__u32)flags & O_CLOEXEC};
    long result = ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &addition) < 0 ? -errno : 0;
    close(fd);
    return result ? result : ANSWERED;
}

static long on_open(struct call *call)
{
    return open_with(call, (int)call->rest[0]);
}

static long on_openat2(struct call *call)
{
    uint64_t flags = 0;

    return copy(call, false, call->rest[0], &flags, 8) == 8 ? open_with(call, (int)flags) : -EFAULT;
}

static dev_t number_of_device(const char *file)
{
    return device_is_managed(file) ? makedev(253, 65536) : makedev(10, 224);
}

static long stat_with(struct call *call, int flags)
{
    struct stat facts;

    if (fstatat(AT_FDCWD, call->file, &facts, flags & AT_SYMLINK_NOFOLLOW) != 0)
        return -errno;
    facts.st_uid = 0;
    facts.st_gid = call->view->group;
    if (S_ISSOCK(facts.st_mode)) {
        facts.st_mode = S_IFCHR | 0666;
        facts.st_rdev = number_of_device(call->file);
    }
    return give(call, call->rest[0], &facts, sizeof facts, 0);
}

static long on_fstatat(struct call *call)
{
    return stat_with(call, (int)call->rest[1]);
}

#ifdef SYS_stat
static long on_stat(struct call *call)
{
    return stat_with(call, call->request->data.nr == SYS_lstat ? AT_SYMLINK_NOFOLLOW : 0);
}
#endif

static long on_statx(struct call *call)
{
    struct statx facts;

    if (statx(AT_FDCWD, call->file, (int)call->rest[0], STATX_BASIC_STATS, &facts) != 0)
        return -errno;
    facts.stx_uid = 0;
    facts.stx_gid = call->view->group;
    if (S_ISSOCK(facts.stx_mode)) {
        facts.stx_mode = S_IFCHR | 0666;
        facts.stx_rdev_major = major(number_of_device(call->file));
        facts.stx_rdev_minor = minor(number_of_device(call->file));
    }
    return give(call, call->rest[2], &facts, sizeof facts, 0);
}

static long on_access(struct call *call)
{
    return access(call->file, (int)call->rest[0]) == 0 ? 0 : -errno;
}

static long on_readlink(struct call *call)
{
    char target[PATH_MAX];
    ssize_t size =
        readlink(call->file, target, call->rest[1] < PATH_MAX ? call->rest[1] : PATH_MAX);

    return size < 0 ? -errno : give(call, call->rest[0], target, (size_t)size, size);
}

static long on_xattr(struct call *call)
{
    return access(call->file, F_OK) == 0 ? -EOPNOTSUPP : -errno;
}

/* Returns the number after a label in one of the caller's files in /proc, or -1. */
static long number_in(const struct call *call, const char *name, const char *label)
{
    char text[PAGE] = "";

    (void)snprintf(text, sizeof text, "/proc/%u/%s", call->request->pid, name);
    int fd = open(text, O_RDONLY);
    ssize_t size = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    if (fd >= 0)
        close(fd);
    text[size < 0 ? 0 : size] = '\0';
    const char *found = strstr(text, label);
    return found ? strtol(found + strlen(label), NULL, 10) : -1;
}

/* Returns true for every other call at a folder's start: that one gets our entries. */
static bool is_first_read(const struct call *call, int fd)
{
    static struct {
        long process;
        int fd;
    } listers[MAX_LISTERS];
    static size_t next;
    char name[32];

    (void)snprintf(name, sizeof name, "fdinfo/%d", fd);
    if (number_in(call, name, "pos:") != 0)
        return false;
    long process = number_in(call, "status", "\nTgid:");
    for (size_t i = 0; i < MAX_LISTERS; i++) {
        if (listers[i].process == process && listers[i].fd == fd) {
            listers[i].process = 0;
            return false;
        }
    }
    listers[next].process = process;
    listers[next].fd = fd;
    next = (next + 1) % MAX_LISTERS;
    return true;
}

/* Lists those of our files that the host's folder lacks. The host's own entries follow. */
static long on_getdents(struct call *call)
{
    const __u64 *arguments = call->request->data.args;
    const struct paths *ours = &call->view->ours;
    static char entries[MAX_PATHS * sizeof(struct dirent64)];
    char folder[PATH_MAX];
    size_t size = 0;

    if (!folder_of(call, (int)arguments[0], folder))
        return GO_ON;
    for (size_t i = 0; i < ours->count; i++) {
        const char *path = ours->list[i];
        const char *name = strrchr(path, '/') + 1;
        struct dirent64 entry = {.d_ino = i + 1};
        struct stat facts;

        if (strlen(folder) + 1 != (size_t)(name - path) ||
            strncmp(path, folder, strlen(folder)) != 0)
            continue;
        (void)snprintf(call->file, sizeof call->file, "%s%s", call->view->tree, path);
        if (access(path, F_OK) == 0 || stat(call->file, &facts) != 0)
            continue;
        entry.d_type = S_ISSOCK(facts.st_mode) ? DT_CHR : (unsigned char)IFTODT(facts.st_mode);
        (void)snprintf(entry.d_name, sizeof entry.d_name, "%s", name);
        entry.d_reclen = (offsetof(struct dirent64, d_name) + strlen(name) + 8) & ~7U;
        memcpy(entries + size, &entry, entry.d_reclen);
        size += entry.d_reclen;
    }
    if (!size || size > arguments[2] || !is_first_read(call, (int)arguments[0]))
        return GO_ON;
    return give(call, arguments[1], entries, size, (long)size);
}

/* Keeps the program from the daemons that hold the host's TPM. What cannot be read is refused. */
static long on_connect(struct call *call)
{
    const __u64 *arguments = call->request->data.args;
    union {
        struct sockaddr_un local;
        struct sockaddr_in internet; /* IPv6 has its port in the same place */
        char bytes[sizeof(struct sockaddr_un) + 1];
    } address = {.bytes = ""};
    size_t size = arguments[2] < sizeof address.local ? arguments[2] : sizeof address.local;
    struct stat asked;
    struct stat closed;

    if (copy(call, false, arguments[1], &address, size) != (ssize_t)size)
        return -EACCES;
    if (address.local.sun_family == AF_INET || address.local.sun_family == AF_INET6)
        return call->view->port && ntohs(address.internet.sin_port) == call->view->port
                   ? -ECONNREFUSED
                   : GO_ON;
    const char *path = address.bytes + offsetof(struct sockaddr_un, sun_path);
    (void)snprintf(call->file, sizeof call->file, "/proc/%u/%s/%s", call->request->pid,
                   path[0] == '/' ? "root" : "cwd", path);
    if (address.local.sun_family != AF_UNIX || stat(call->file, &asked) != 0)
        return GO_ON;
    for (size_t i = 0; i < call->view->sockets.count; i++) {
        if (stat(call->view->sockets.list[i], &closed) == 0 && closed.st_ino == asked.st_ino &&
            closed.st_dev == asked.st_dev)
            return -ECONNREFUSED;
    }
    return GO_ON;
}

/* `path` and `flags` count arguments. A path that is the second follows its folder. */
static const struct handler {
    unsigned number;
    int path;
    int flags; /* a call that has AT_EMPTY_PATH here is about a descriptor, and goes straight on */
    long (*answer)(struct call *);
} handlers[] = {
    {SYS_openat, 1, NONE, on_open},
    {SYS_newfstatat, 1, 3, on_fstatat},
    {SYS_statx, 1, 2, on_statx},
    {SYS_openat2, 1, NONE, on_openat2},
    {SYS_faccessat, 1, NONE, on_access},
    {SYS_faccessat2, 1, NONE, on_access},
    {SYS_readlinkat, 1, NONE, on_readlink},
    {SYS_getxattr, 0, NONE, on_xattr},
    {SYS_lgetxattr, 0, NONE, on_xattr},
    {SYS_listxattr, 0, NONE, on_xattr},
    {SYS_llistxattr, 0, NONE, on_xattr},
#ifdef SYS_stat
    {SYS_open, 0, NONE, on_open},
    {SYS_stat, 0, NONE, on_stat},
    {SYS_lstat, 0, NONE, on_stat},
    {SYS_access, 0, NONE, on_access},
    {SYS_readlink, 0, NONE, on_readlink},
#endif
    {SYS_getdents64, NONE, NONE, on_getdents},
    {SYS_connect, NONE, NONE, on_connect},
};

#define HANDLER_COUNT (sizeof handlers / sizeof handlers[0])
#define LOAD(field)                                                                                \
    (struct sock_filter) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define JUMP(test, value, yes, no) (struct sock_filter) BPF_JUMP(BPF_JMP | (test), value, yes, no)
#define RETURN(action) (struct sock_filter) BPF_STMT(BPF_RET, action)

int calls_filter(const struct view *view)
{
    struct sock_filter code[5 + 5 * HANDLER_COUNT] = {LOAD(arch), JUMP(BPF_JEQ, ARCHITECTURE, 1, 0),
                                                      RETURN(SECCOMP_RET_ALLOW), LOAD(nr)};
    struct sock_fprog program = {4, code};

    if (!ARCHITECTURE) {
        errno = ENOSYS;
        return -1;
    }
    for (const struct handler *one = handlers; one < handlers + HANDLER_COUNT; one++) {
        if (one->number == SYS_connect && !view->sockets.count && !view->port)
            continue;
        code[program.len++] = JUMP(BPF_JEQ, one->number, 0, one->flags == NONE ? 1 : 4);
        if (one->flags != NONE) {
            code[program.len] = LOAD(args);
            code[program.len++].k += 8 * (unsigned)one->flags;
            code[program.len++] = JUMP(BPF_JSET, AT_EMPTY_PATH, 0, 1);
            code[program.len++] = RETURN(SECCOMP_RET_ALLOW);
        }
        code[program.len++] = RETURN(SECCOMP_RET_USER_NOTIF);
    }
    code[program.len++] = RETURN(SECCOMP_RET_ALLOW);
    /* The second flag is Linux 5.19's, and keeps a signal from interrupting a call that we have. */
    unsigned flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV |
                     SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
}

void calls_answer(const struct view *view, int listener, const struct seccomp_notif *request)
{
    static struct call call;
    const struct handler *handler = handlers;
    const __u64 *arguments = request->data.args;
    char path[PATH_MAX];
    long result = GO_ON;

    while (handler->number != (unsigned)request->data.nr)
        handler++;
    call.view = view;
    call.listener = listener;
    call.request = request;
    call.rest = arguments + handler->path + 1;
    if (handler->path == NONE ||
        (read_path(&call, arguments[handler->path], path) &&
         redirect(&call, handler->path ? (int)arguments[0] : AT_FDCWD, path)))
        result = handler->answer(&call);

    struct seccomp_notif_resp response = {.id = request->id};
    if (result == GO_ON)
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else if (result < 0)
        response.error = (int)result;
    else
        response.val = result;
    if (result != ANSWERED)
        (void)ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}
