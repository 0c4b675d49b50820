/*
 * docs/traces.md describes both files. Every string written here is the plugin's
 * own or the table's. A write that fails is counted and otherwise ignored: a
 * full disk must not take a TPM down.
 */
#include "trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "refuse.h"

#define TRACE_FORMAT 1
#define STATUS_FORMAT 1

/* Nanoseconds as milliseconds, exactly. */
#define MS_FORMAT "%" PRId64 ".%06" PRId64
#define MS(ns) (ns) / NS_PER_MS, (ns) % NS_PER_MS

/* Holds the longest header, and a line with every op in it. */
struct text {
    char data[4096];
    size_t size;
};

static const struct table *table;
static int trace_fd = -1;
static int status_fd = -1;
static struct text line;

static struct {
    uint64_t commands;
    uint64_t late;
    uint64_t lost;
    double charged_ms;
} totals;

__attribute__((format(printf, 2, 3))) static void append(struct text *text, const char *format, ...)
{
    size_t room = sizeof text->data - text->size;
    va_list arguments;

    va_start(arguments, format);
    int size = vsnprintf(text->data + text->size, room, format, arguments);
    va_end(arguments);
    if (size > 0 && (size_t)size < room)
        text->size += (size_t)size;
}

static int open_output(const char *path, int flags)
{
    if (!path)
        return -1;
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0600);
    if (fd < 0)
        refuse("cannot write %s: %s", path, strerror(errno));
    return fd;
}

void trace_open(const struct table *prices, const char *trace_path, const char *status_path)
{
    table = prices;
    trace_fd = open_output(trace_path, O_APPEND);
    status_fd = open_output(status_path, O_TRUNC);
}

static void write_line(void)
{
    if (write(trace_fd, line.data, line.size) != (ssize_t)line.size)
        totals.lost++;
}

/* Its numbers have a fixed width, so that a reader who meets a write still finds whole JSON. */
static void write_status(void)
{
    struct text status;

    if (status_fd < 0)
        return;
    status.size = 0;
    append(&status,
           "{\"format\":%d,%s,\"pid\":%10ld,\"commands\":%20" PRIu64 ",\"charged_ms\":%24.3f,"
           "\"late\":%20" PRIu64 ",\"lost\":%20" PRIu64 "}\n",
           STATUS_FORMAT, table->header, (long)getpid(), totals.commands, totals.charged_ms,
           totals.late, totals.lost);
    if (pwrite(status_fd, status.data, status.size, 0) < 0)
        return; /* the next command tries again */
}

void trace_start(enum tpm_version tpm_version, uint32_t libtpms_version)
{
    if (trace_fd >= 0) {
        line.size = 0;
        append(&line,
               "{\"format\":%d,%s,\"tpm_version\":\"%s\",\"versions\":{\"swtpm-timing\":\"%s\","
               "\"libtpms\":\"%u.%u.%u\",\"openssl\":\"%s\"}}\n",
               TRACE_FORMAT, table->header, tpm_version_names[tpm_version], SWTPM_TIMING_VERSION,
               libtpms_version >> 16, libtpms_version >> 8 & 0xff, libtpms_version & 0xff,
               OpenSSL_version(OPENSSL_VERSION_STRING));
        write_line();
    }
    write_status();
}

static void append_ops(const struct work *work)
{
    const char *separator = "";

    append(&line, ",\"ops\":{");
    for (int op = OP_OUT_BYTE + 1; op < OP_COUNT; op++) {
        if (work->counts[op]) {
            append(&line, "%s\"%s\":%" PRIu32, separator, op_names[op], work->counts[op]);
            separator = ",";
        }
    }
    append(&line, "}");
}

void trace_prepare(const struct work *work, const struct charge *charge, int64_t arrival_ns)
{
    totals.commands++;
    totals.charged_ms += (double)charge->ns / NS_PER_MS;
    if (trace_fd < 0)
        return;

    int64_t unix_ns = clock_ns(CLOCK_REALTIME) - (clock_ns(CLOCK_MONOTONIC) - arrival_ns);
    line.size = 0;
    append(&line, "{\"seq\":%" PRIu64 ",\"time\":%" PRId64 ".%06" PRId64 ",\"command\":\"%s\"",
           totals.commands, unix_ns / NS_PER_S, unix_ns % NS_PER_S / 1000, work->command);
    if (work->variant[0])
        append(&line, ",\"variant\":\"%s\"", work->variant);
    if (work->template_id)
        append(&line, ",\"template\":\"%08" PRIx32 "\"", work->template_id);
    append(&line, ",\"rc\":%" PRIu32 ",\"in_bytes\":%" PRIu32 ",\"out_bytes\":%" PRIu32, work->rc,
           work->counts[OP_IN_BYTE], work->counts[OP_OUT_BYTE]);
    append_ops(work);
    append(&line, ",\"idle_ms\":" MS_FORMAT ",\"charged_ms\":" MS_FORMAT ",\"basis\":\"%s\"",
           MS(work->idle_ns), MS(charge->ns), basis_names[charge->basis]);
    if (charge->assumed_ns)
        append(&line, ",\"assumed_ms\":" MS_FORMAT, MS(charge->assumed_ns));
    if (table->has_energy)
        append(&line, ",\"charged_mj\":%.6f", charge->mj);
}

void trace_finish(const struct delivery *delivery)
{
    totals.late += delivery->late;
    if (trace_fd >= 0) {
        append(&line, ",\"delivered_ms\":" MS_FORMAT, MS(delivery->ns));
        if (delivery->late)
            append(&line, ",\"late\":true");
        if (delivery->interrupted)
            append(&line, ",\"interrupted\":\"%s\"", delivery->interrupted);
        append(&line, "}\n");
        write_line();
    }
    write_status();
}
