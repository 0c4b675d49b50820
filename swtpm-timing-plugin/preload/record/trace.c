/*
 * A line of JSON for each command; docs/formats.md describes it. Every string
 * written here is the plugin's own or comes from the compiled settings.
 *
 * Lines go to the trace, and to a small ring of the latest for `top`. A trace
 * ends for good at its limit or at the first write that fails, so it never has a gap.
 *
 * A whole trace has a last line that says so. Until that is written, the file is locked, so that
 * a reader can tell a trace that is still growing from one whose swtpm was killed.
 */
#include "record/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/clock.h"
#include "record/output.h"
#include "swtpm/log.h"

#define TRACE_FORMAT 1
#define RING_SLOTS 256
#define RING_SLOT_SIZE 1024

static int trace_fd = -1;
static int ring_fd = -1;
static uint64_t trace_size;
static const char *end_cause;
static uint64_t command_count;
static bool has_begun;
static struct text header, line;

/* On a file system without locks, a growing trace only looks as if it was cut short. */
static void set_lock(short type)
{
    (void)fcntl(trace_fd, F_OFD_SETLK, &(struct flock){.l_type = type});
}

void trace_open(void)
{
    trace_fd = output_open("SWTPM_TIMING_TRACE", O_APPEND);
    set_lock(F_WRLCK);
    ring_fd = output_open("SWTPM_TIMING_RECENT", O_TRUNC);
}

const char *trace_end_cause(void)
{
    return end_cause;
}

/* printf would take a tenth of a round trip for each line. */
static inline void add(const char *string)
{
    text_add_bytes(&line, string, strlen(string));
}

static inline void add_string(const char *key, const char *value)
{
    add(key);
    add("\"");
    add(value);
    add("\"");
}

static inline void add_count(const char *key, uint64_t count)
{
    add(key);
    text_add_decimal(&line, count, 0);
}

/* Nanoseconds as milliseconds, exactly. */
static inline void add_ms(const char *key, int64_t ns)
{
    add(key);
    text_add_decimal(&line, ns > 0 ? (uint64_t)ns : 0, 6);
}

static void end_early(const char *cause)
{
    end_cause = cause;
    set_lock(F_UNLCK);
}

static bool write_line(const struct text *text)
{
    if (end_cause)
        return false;
    ssize_t written = write(trace_fd, text->data, text->size);
    trace_size += text->size;
    if (written == (ssize_t)text->size)
        return true;
    if (written < 0 && errno == EAGAIN)
        log_line("the trace has ended, because its reader does not keep up");
    else
        log_line("the trace has ended: %s", strerror(written < 0 ? errno : ENOSPC));
    end_early("error");
    return false;
}

void trace_describe(const struct settings *settings, enum tpm_version tpm_version,
                    uint32_t libtpms_version)
{
    header.size = 0;
    text_append(&header,
                "{\"format\":%d,%s,\"closes\":true,\"tpm_version\":\"%s\",\"versions\":{\"swtpm-"
                "timing\":\"%s\","
                "\"libtpms\":\"%u.%u.%u\",\"openssl\":\"%s\"}}\n",
                TRACE_FORMAT, settings->header, tpm_version_names[tpm_version],
                SWTPM_TIMING_VERSION, libtpms_version >> 16, libtpms_version >> 8 & 0xff,
                libtpms_version & 0xff, OpenSSL_version(OPENSSL_VERSION_STRING));
}

void trace_begin(void)
{
    struct stat old;

    if (trace_fd < 0 || has_begun)
        return;
    has_begun = true;
    if (fstat(trace_fd, &old) == 0 && old.st_size && ftruncate(trace_fd, 0) != 0) {
        log_line("the earlier trace cannot be replaced: %s", strerror(errno));
        end_early("error");
    }
    write_line(&header);
}

/* This runs when swtpm exits, and not when it is killed or crashes. */
__attribute__((destructor)) static void write_last_line(void)
{
    if (!has_begun)
        return;
    line.size = 0;
    add_count("{\"end\":", command_count);
    add("}\n");
    write_line(&line);
}

static void append_work(const struct work *work)
{
    const char *separator = "";

    add_string(",\"command\":", work->command);
    if (work->variant[0])
        add_string(",\"variant\":", work->variant);
    if (work->template_id)
        text_append(&line, ",\"template\":\"%08" PRIx32 "\"", work->template_id);
    add_count(",\"rc\":", work->rc);
    add_count(",\"in_bytes\":", work->counts[OP_IN_BYTE]);
    add_count(",\"out_bytes\":", work->counts[OP_OUT_BYTE]);
    add(",\"ops\":{");
    for (int op = OP_OUT_BYTE + 1, bound = work_op_bound(work); op < bound; op++) {
        if (work->counts[op]) {
            add_string(separator, op_names[op]);
            add_count(":", work->counts[op]);
            separator = ",";
        }
    }
    add_ms("},\"idle_ms\":", work->idle_ns);
}

/* An object with a list of names for each kind, and with an object of sizes for the limits. */
static void append_needs(const struct needs *needs)
{
    const char *separator = "";
    char name[NAME_SIZE];

    add(",\"needs\":{");
    for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
        const char *brackets = kind == KIND_LIMIT ? "{}" : "[]";
        size_t count = 0;

        for (const struct need *need = needs->list; need < needs->list + needs->count; need++) {
            if (need->kind != kind || need->is_evident)
                continue;
            if (count == 0)
                text_append(&line, "%s\"%s\":%c", separator, kind_names[kind], brackets[0]);
            ability_name(kind, need->id, name);
            text_append(&line, "%s\"%s\"", count++ ? "," : "", name);
            if (kind == KIND_LIMIT)
                text_append(&line, ":%" PRIu32, need->size);
            separator = ",";
        }
        if (count)
            text_append(&line, "%c", brackets[1]);
    }
    add("}");
}

static void append_refusal(const struct need *unmet)
{
    char name[NAME_SIZE];

    ability_name(unmet->kind, unmet->id, name);
    text_append(&line, ",\"refused\":\"%s\"", name);
}

static void append_charge(const struct settings *settings, const struct charge *charge)
{
    add_ms(",\"charged_ms\":", charge->ns);
    add_string(",\"basis\":", basis_names[charge->basis]);
    if (charge->assumed_ns)
        add_ms(",\"assumed_ms\":", charge->assumed_ns);
    if (charge->mean_ns != charge->ns)
        add_ms(",\"mean_ms\":", charge->mean_ns);
    if (charge->inflated_ns)
        add_ms(",\"inflated_ms\":", charge->inflated_ns);
    if (settings->has_energy)
        text_append(&line, ",\"charged_mj\":%.6f", charge->mj);
}

void trace_prepare(const struct settings *settings, const struct entry *entry)
{
    if (trace_fd < 0 && ring_fd < 0)
        return;

    int64_t unix_ns = clock_ns(CLOCK_REALTIME) - (clock_ns(CLOCK_MONOTONIC) - entry->arrival_ns);
    line.size = 0;
    add_count("{\"seq\":", entry->seq);
    add(",\"time\":");
    text_add_decimal(&line, (uint64_t)unix_ns / 1000, 6);
    append_work(entry->work);
    if (entry->subject.pcr != NO_PCR)
        add_count(",\"pcr\":", entry->subject.pcr);
    if (entry->subject.key) {
        add_count(",\"key\":", entry->subject.key);
        add_string(",\"key_use\":", entry->subject.key_use);
    }
    if (entry->needs)
        append_needs(entry->needs);
    if (entry->unmet)
        append_refusal(entry->unmet);
    append_charge(settings, &entry->charge);
    if (fault_name(entry->injection))
        text_append(&line, ",\"fault\":\"%s\"", fault_name(entry->injection));
    if (entry->injection.stall_ns)
        add_ms(",\"stall_ms\":", entry->injection.stall_ns);
}

/* A slot is a line padded with spaces. One too long for it shows as damaged, and is skipped. */
static void write_to_ring(uint64_t seq)
{
    struct text slot;

    slot.size = 0;
    text_append(&slot, "%.*s}%*s", (int)line.size, line.data, RING_SLOT_SIZE, "");
    slot.size = RING_SLOT_SIZE;
    slot.data[RING_SLOT_SIZE - 1] = '\n';
    output_overwrite(ring_fd, &slot, seq % RING_SLOTS * RING_SLOT_SIZE);
}

bool trace_finish(const struct settings *settings, const struct entry *entry,
                  const struct delivery *delivery)
{
    if (trace_fd < 0 && ring_fd < 0)
        return true;
    add_ms(",\"delivered_ms\":", delivery->ns);
    if (delivery->late)
        add(",\"late\":true");
    if (delivery->interrupted)
        text_append(&line, ",\"interrupted\":\"%s\"", delivery->interrupted);
    if (ring_fd >= 0)
        write_to_ring(entry->seq);
    if (trace_fd < 0)
        return true;

    bool is_last = trace_size + 2 * sizeof line.data > settings->trace_limit;
    if (entry->new_settings)
        text_append(&line, ",\"changed\":{%s}", settings->header);
    add(is_last ? ",\"last\":true}\n" : "}\n");
    trace_begin();
    bool written = write_line(&line);
    command_count += written;
    if (written && is_last)
        end_early("limit");
    return written;
}
