/*
 * Holds a reply back while swtpm stays responsive.
 *
 * swtpm has one thread. While it sleeps, QEMU blocks on any control message,
 * and the guest and the monitor freeze with it. So the wait watches swtpm's own
 * descriptors, which it learns from the poll() of swtpm's main loop.
 */
#include "swtpm/wait.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"
#include "swtpm/intercept.h"
#include "swtpm/saving.h"

/*
 * The end of a wait is spun, because the kernel wakes a sleeper about this late. A longer spin is
 * no more accurate, and holds up the other TPMs of a crowded host.
 */
#define SPIN_NS 100000

/* ppoll() may oversleep by a thousandth of its time-out, or a 200th if niced; so ask for less. */
#define SLACK_DIVISOR 128

/* tpm2-tss sends this on a connection of its own whenever a program starts: it ends no wait. */
#define CMD_SET_LOCALITY 5

/* The order of the descriptors that swtpm's main loop polls. */
enum { DATA_CLIENT, SIGNAL_PIPE, CONTROL_LISTENER, CONTROL_CLIENT, DATA_LISTENER, SLOT_COUNT };

/* A wait watches two more. */
enum { AWAITED = SLOT_COUNT, SAVING, WATCHED_COUNT };

static int swtpm_fds[SLOT_COUNT] = {-1, -1, -1, -1, -1};

/* A control connection that a wait accepted, to see its message, and that swtpm is yet to get. */
static int held_fd = -1;

/* Reading a command takes swtpm no longer than this, unless it has had to wait for the rest. */
#define READ_NS 100000

/* When swtpm last saw that a command had come. */
static int64_t readable_ns;

int64_t wait_arrival_ns(void)
{
    int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
    int64_t arrival_ns = now_ns - readable_ns <= READ_NS ? readable_ns : now_ns;

    readable_ns = 0;
    return arrival_ns;
}

int wait_client_fd(void)
{
    return swtpm_fds[DATA_CLIENT];
}

static void (*poll_callback)(void);

void wait_init(void (*on_poll)(void))
{
    poll_callback = on_poll;
    prctl(PR_SET_TIMERSLACK, 1UL);
}

/*
 * swtpm sends its own start-up command before its loop has polled anything. The pipe on which it
 * reports SIGTERM is the one that it made just before it installed the handler.
 */
static int latest_pipe = -1;

EXPORT int pipe(int pipedes[2])
{
    int result = REAL(pipe)(pipedes);

    latest_pipe = result == 0 ? pipedes[0] : -1;
    return result;
}

EXPORT sighandler_t signal(int sig, sighandler_t handler)
{
    if (sig == SIGTERM && handler != SIG_DFL && handler != SIG_IGN)
        swtpm_fds[SIGNAL_PIPE] = latest_pipe;
    return REAL(signal)(sig, handler);
}

/* glibc 2.36 wrongly declares that poll() does not read its descriptors. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

EXPORT int poll(struct pollfd *fds, nfds_t nfds, int timeout)
{
    if (nfds != SLOT_COUNT)
        return REAL(poll)(fds, nfds, timeout);

    poll_callback();
    /* swtpm leaves a listener out while it has a client; remember it all the same. */
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (fds[slot].fd >= 0 || slot == DATA_CLIENT || slot == CONTROL_CLIENT)
            swtpm_fds[slot] = fds[slot].fd;
    }
    if (held_fd < 0 || fds[CONTROL_LISTENER].fd < 0) {
        int ready = REAL(poll)(fds, nfds, timeout);

        if (ready > 0 && fds[DATA_CLIENT].revents & POLLIN)
            readable_ns = clock_ns(CLOCK_MONOTONIC);
        return ready;
    }
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        fds[slot].revents = slot == CONTROL_LISTENER ? POLLIN : 0;
    return 1;
}

__extension__ EXPORT int accept(int fd, __SOCKADDR_ARG addr, socklen_t *restrict addr_len)
{
    if (fd != swtpm_fds[CONTROL_LISTENER])
        return REAL(accept)(fd, addr, addr_len);
    swtpm_fds[CONTROL_CLIENT] = held_fd >= 0 ? held_fd : REAL(accept)(fd, addr, addr_len);
    held_fd = -1;
    return swtpm_fds[CONTROL_CLIENT];
}

static bool has_control_message(int fd, bool *closed)
{
    uint32_t code = 0;
    ssize_t size = recv(fd, &code, sizeof code, MSG_PEEK | MSG_DONTWAIT);

    *closed = size <= 0;
    return size > 0 && ntohl(code) != CMD_SET_LOCALITY;
}

/* Returns why the wait must end, or adjusts what is watched and returns NULL. */
static const char *react(struct pollfd *watched)
{
    if (watched[SIGNAL_PIPE].revents)
        return "signal";
    if (watched[SAVING].revents && saving_is_under_way())
        return "save";
    if (saving_fd() < 0)
        watched[SAVING].fd = -1;
    if (watched[DATA_CLIENT].revents & ~POLLRDHUP || watched[DATA_LISTENER].revents)
        return "closed";
    /* This client may still be reading; over TCP there is no telling. Serve it unless another
     * comes. */
    if (watched[DATA_CLIENT].revents) {
        watched[DATA_CLIENT].events = 0;
        watched[DATA_LISTENER].fd = swtpm_fds[DATA_LISTENER];
    }
    if (watched[CONTROL_CLIENT].revents) {
        bool closed = false;

        if (has_control_message(watched[CONTROL_CLIENT].fd, &closed))
            return "control";
        watched[CONTROL_CLIENT].fd = -1;
        if (closed && held_fd < 0)
            watched[CONTROL_LISTENER].fd = swtpm_fds[CONTROL_LISTENER];
    } else if (watched[CONTROL_LISTENER].revents) {
        held_fd = REAL(accept)(watched[CONTROL_LISTENER].fd, (__SOCKADDR_ARG){NULL}, NULL);
        watched[CONTROL_LISTENER].fd = -1;
        watched[CONTROL_CLIENT].fd = held_fd;
    }
    return NULL;
}

/* A save cuts a delay short. It cannot end a wait for an extension's reply on `fd`. */
const char *wait_for_input(int fd, int64_t deadline_ns)
{
    int control_fd = held_fd >= 0 ? held_fd : swtpm_fds[CONTROL_CLIENT];
    /* Neither the next command nor a second client ends a wait: each takes its turn. */
    struct pollfd watched[WATCHED_COUNT] = {
        [DATA_CLIENT] = {swtpm_fds[DATA_CLIENT], POLLRDHUP, 0},
        [SIGNAL_PIPE] = {swtpm_fds[SIGNAL_PIPE], POLLIN, 0},
        [CONTROL_LISTENER] = {control_fd < 0 ? swtpm_fds[CONTROL_LISTENER] : -1, POLLIN, 0},
        [CONTROL_CLIENT] = {control_fd, POLLIN, 0},
        [DATA_LISTENER] = {-1, POLLIN, 0},
        [AWAITED] = {fd, POLLIN, 0},
        [SAVING] = {fd < 0 ? saving_fd() : -1, POLLIN, 0},
    };

    for (;;) {
        int64_t left_ns = deadline_ns - clock_ns(CLOCK_MONOTONIC);

        if (left_ns <= 0)
            return NULL;
        int64_t sleep_ns = left_ns - left_ns / SLACK_DIVISOR - SPIN_NS;
        if (sleep_ns <= 0)
            continue;
        struct timespec timeout = {sleep_ns / NS_PER_S, sleep_ns % NS_PER_S};
        if (ppoll(watched, WATCHED_COUNT, &timeout, NULL) <= 0)
            continue;
        const char *reason = react(watched);
        if (reason || watched[AWAITED].revents)
            return reason;
    }
}

const char *wait_until(int64_t deadline_ns)
{
    if (deadline_ns <= clock_ns(CLOCK_MONOTONIC))
        return NULL;
    if (saving_is_under_way())
        return "save";

    const char *reason = wait_for_input(-1, deadline_ns);
    saving_note_release();
    return reason;
}
