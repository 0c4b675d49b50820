#include "extension/runner.h"

#include <errno.h>
#include <libtpms/tpm_library.h>
#include <poll.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"
#include "swtpm/intercept.h"
#include "swtpm/refuse.h"
#include "swtpm/wait.h"

#define MAX_MESSAGE_SIZE (96 << 10)

/* The runner ends a command after 10 s. This is for a runner that is itself stuck. */
#define COMMAND_NS (15 * NS_PER_S)

/* Once swtpm has a control message to serve, a command has this long to finish. */
#define GRACE_MS 2000

#define ANY_SERIAL 0

#define MAX_GROUPS 1024

struct header {
    uint32_t kind;
    uint32_t serial;
    uint32_t sizes[MESSAGE_PARTS];
};

static pid_t runner;
static bool awaits_account;
static int channel = -1;
static uint32_t serial;
static int64_t deadline_ns;
static bool interrupted;
static bool stuck; /* it let a deadline pass, and has said nothing since */
static uint8_t inbox[MAX_MESSAGE_SIZE];

void runner_start(char *const *arguments)
{
    char *const no_variables[] = {NULL};
    posix_spawn_file_actions_t actions;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        refuse("cannot make a channel for the extensions: %s", strerror(errno));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    int error = posix_spawn(&runner, arguments[0], &actions, NULL, arguments, no_variables);
    if (error)
        refuse("cannot run %s for the extensions: %s%s", arguments[0], strerror(error),
               error == EACCES ? " (under libvirt, `swtpm-timing doctor` names a denial)" : "");
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    channel = ends[0];
    awaits_account = geteuid() == 0;
}

pid_t runner_pid(void)
{
    return runner;
}

/*
 * The runner has to be started before swtpm acts on --runas and --chroot. If it is root, it loads
 * no extension until it is told swtpm's account. In each of swtpm's modes that is settled by the
 * time the TPM is initialised.
 */
void runner_tell_account(void)
{
    if (awaits_account) {
        gid_t ids[2 + MAX_GROUPS] = {geteuid(), getegid()};
        int groups = getgroups(MAX_GROUPS, &ids[2]);
        size_t size = (2 + (size_t)(groups > 0 ? groups : 0)) * sizeof ids[0];

        awaits_account = false;
        runner_send(&(struct message){MESSAGE_ACCOUNT, {{(const uint8_t *)ids, size}}});
    }
}

const char *runner_begin(void)
{
    while (recv(channel, inbox, sizeof inbox, MSG_DONTWAIT) > 0)
        stuck = false;
    serial = serial % UINT32_MAX + 1;
    deadline_ns = clock_ns(CLOCK_MONOTONIC) + COMMAND_NS;
    interrupted = false;
    return stuck ? "its process is stuck" : NULL;
}

const char *runner_send(const struct message *message)
{
    struct header header = {message->kind, serial, {0}};
    struct iovec pieces[1 + MESSAGE_PARTS] = {{&header, sizeof header}};
    struct msghdr whole = {.msg_iov = pieces, .msg_iovlen = 1 + MESSAGE_PARTS};

    for (int i = 0; i < MESSAGE_PARTS; i++) {
        header.sizes[i] = (uint32_t)message->parts[i].size;
        pieces[1 + i] = (struct iovec){(void *)message->parts[i].data, message->parts[i].size};
    }
    return sendmsg(channel, &whole, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? "its process is gone" : NULL;
}

static void wait_for_message(void)
{
    int64_t left_ns = deadline_ns - clock_ns(CLOCK_MONOTONIC);

    if (interrupted) {
        poll(&(struct pollfd){channel, POLLIN, 0}, 1, left_ns > 0 ? (int)(left_ns / NS_PER_MS) : 0);
    } else if (wait_for_input(channel, deadline_ns)) {
        interrupted = true;
        deadline_ns = clock_ns(CLOCK_MONOTONIC) + GRACE_MS * NS_PER_MS;
    }
}

/* Returns false for a message that is damaged, or that belongs to an earlier command. */
static bool unpack(size_t size, struct message *message)
{
    struct header header;
    size_t offset = sizeof header;

    if (size < sizeof header)
        return false;
    memcpy(&header, inbox, sizeof header);
    message->kind = header.kind;
    for (int i = 0; i < MESSAGE_PARTS; i++) {
        if (header.sizes[i] > size - offset)
            return false;
        message->parts[i] = (struct bytes){inbox + offset, header.sizes[i]};
        offset += header.sizes[i];
    }
    return header.serial == serial || header.serial == ANY_SERIAL;
}

const char *runner_receive(struct message *message)
{
    while (clock_ns(CLOCK_MONOTONIC) < deadline_ns) {
        wait_for_message();
        ssize_t size = recv(channel, inbox, sizeof inbox, MSG_DONTWAIT);
        if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR))
            return "its process is gone";
        if (size > 0 && unpack((size_t)size, message))
            return NULL;
    }
    stuck = true;
    return interrupted ? "swtpm could wait no longer" : "its process is stuck";
}
