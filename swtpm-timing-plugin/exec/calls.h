/* Answers a program's system calls about the files of its TPM. */
#pragma once

#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define MAX_PATHS 64

struct paths {
    size_t count;
    const char *list[MAX_PATHS];
};

struct view {
    const char *tree;     /* holds each of the `ours` under its whole path; a socket is a device */
    struct paths ours;    /* files and folders that stand in for the host's */
    struct paths sockets; /* no connection is made to these Unix sockets ... */
    unsigned port;        /* ... nor, unless it is 0, to this TCP port */
    gid_t group;          /* of our files, whose owner is root */
};

/* Puts the calling process under a filter. Returns its listener, or -1 and errno. */
int calls_filter(const struct view *view);

void calls_answer(const struct view *view, int listener, const struct seccomp_notif *request);
