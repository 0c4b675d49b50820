/*
 * usage: client idle|crowd CHARGE_MS PERIOD_MS ROUNDS SOCKET...
 *
 * Sends TPM2_GetRandom, and prints "SOCKET_NUMBER MILLISECONDS" for each round trip.
 *
 * idle   takes turns. Before each command it sleeps for the period, so every TPM has been idle.
 * crowd  sends each TPM a command every period, or at once if the period is the charge.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/clock.h"

#define FIRST_SOCKET 5
#define MAX_EVENTS 64

static struct tpm {
    int fd;
    int64_t sent_ns; /* 0 while it has no command */
    long rounds;
} * tpms;
static int tpm_count;

static void send_command(struct tpm *tpm)
{
    static const uint8_t get_random[] = {0x80, 1, 0, 0, 0, 12, 0, 0, 1, 0x7b, 0, 32};

    tpm->rounds++;
    tpm->sent_ns = clock_ns(CLOCK_MONOTONIC);
    if (write(tpm->fd, get_random, sizeof get_random) < 0)
        err(EXIT_FAILURE, "write");
}

static void receive_reply(struct tpm *tpm)
{
    uint8_t reply[64];

    if (read(tpm->fd, reply, sizeof reply) != 44)
        errx(EXIT_FAILURE, "a TPM did not answer as it should");
    printf("%td %.4f\n", tpm - tpms, (double)(clock_ns(CLOCK_MONOTONIC) - tpm->sent_ns) / 1e6);
    tpm->sent_ns = 0;
}

static struct timespec in_timespec(int64_t ns)
{
    return ns > 0 ? (struct timespec){ns / NS_PER_S, ns % NS_PER_S} : (struct timespec){0, 0};
}

static void take_turns(int64_t period_ns, long rounds)
{
    for (long turn = 0; turn < rounds * tpm_count; turn++) {
        struct timespec pause = in_timespec(period_ns);

        nanosleep(&pause, NULL);
        send_command(&tpms[turn % tpm_count]);
        receive_reply(&tpms[turn % tpm_count]);
    }
}

static void crowd(int64_t period_ns, long rounds, int is_always_busy)
{
    int replies = epoll_create1(0);
    int64_t start_ns = clock_ns(CLOCK_MONOTONIC);
    long planned = (is_always_busy ? 1 : rounds) * tpm_count;
    long turn = 0;

    for (struct tpm *tpm = tpms; tpm < tpms + tpm_count; tpm++)
        epoll_ctl(replies, EPOLL_CTL_ADD, tpm->fd, &(struct epoll_event){EPOLLIN, {.ptr = tpm}});
    for (long left = rounds * tpm_count; left > 0;) {
        struct epoll_event events[MAX_EVENTS];
        struct tpm *next = &tpms[turn % tpm_count];
        int64_t wait_ns = start_ns + turn * period_ns / tpm_count - clock_ns(CLOCK_MONOTONIC);
        int can_send = turn < planned && !next->sent_ns;
        struct timespec timeout = in_timespec(wait_ns);

        if (can_send && wait_ns <= 0) {
            send_command(next);
            turn++;
        }
        int count = epoll_pwait2(replies, events, MAX_EVENTS, can_send ? &timeout : NULL, NULL);
        for (int i = 0; i < count; i++, left--) {
            struct tpm *tpm = events[i].data.ptr;

            receive_reply(tpm);
            if (is_always_busy && tpm->rounds < rounds)
                send_command(tpm);
        }
    }
}

int main(int argc, char **argv)
{
    static char output[64 << 20]; /* so that printing never waits for the reader */

    if (argc <= FIRST_SOCKET)
        errx(EXIT_FAILURE, "this is a part of ./run bench");
    int64_t period_ns = (int64_t)(strtod(argv[3], NULL) * 1e6);
    long rounds = strtol(argv[4], NULL, 10);

    (void)setvbuf(stdout, output, _IOFBF, sizeof output);
    prctl(PR_SET_TIMERSLACK, 1UL);
    tpm_count = argc - FIRST_SOCKET;
    tpms = calloc((size_t)tpm_count, sizeof *tpms);
    if (!tpms)
        err(EXIT_FAILURE, "calloc");
    for (int i = 0; i < tpm_count; i++) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};

        (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[FIRST_SOCKET + i]);
        tpms[i].fd = socket(AF_UNIX, SOCK_STREAM, 0);
        if (connect(tpms[i].fd, (struct sockaddr *)&address, sizeof address) != 0)
            err(EXIT_FAILURE, "%s", address.sun_path);
    }
    if (strcmp(argv[1], "idle") == 0)
        take_turns(period_ns, rounds);
    else
        crowd(period_ns, rounds, strcmp(argv[2], argv[3]) == 0);
    return EXIT_SUCCESS;
}
