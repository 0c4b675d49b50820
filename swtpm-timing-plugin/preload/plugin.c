/*
 * Stands between swtpm and libtpms. Start at TPMLIB_Process: meter, price, wait, trace.
 *
 * The environment switches it on. Only the first variable is needed.
 *   SWTPM_TIMING_TABLE   the file that swtpm_timing/table.py wrote
 *   SWTPM_TIMING_RELOAD  if set, look for a new table before each command
 *   SWTPM_TIMING_TRACE   a file that gets a line for each command
 *   SWTPM_TIMING_RECENT  a file that holds the latest such lines
 *   SWTPM_TIMING_STATUS  a file that holds the running totals
 *   SWTPM_TIMING_EXTENSIONS  the manifest that swtpm_timing/extension_files.py wrote
 *   SWTPM_TIMING_SAVING  a FIFO that holds a byte while the VM is being saved or migrated
 *   SWTPM_TIMING_CRB     if set, refuse a save that would lose a reply
 *   SWTPM_TIMING_PROBE   if set, say that the plugin has loaded and can meter, and exit
 */
#include <errno.h>
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_library.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "extension-state.h"
#include "extension.h"
#include "fault.h"
#include "guard.h"
#include "imports.h"
#include "intercept.h"
#include "meter.h"
#include "price.h"
#include "refuse.h"
#include "saving.h"
#include "settings.h"
#include "status.h"
#include "trace.h"
#include "wait.h"

/* A reply that leaves this long after its deadline is marked as late. */
#define LATE_NS NS_PER_MS

#define CALLERS_FRAME_SIZE (64 << 10)
#define TPM2_CC_SHUTDOWN 0x145

static struct pricer *pricer;
static struct fault_counts fault_counts;
static bool reloads;
static enum tpm_version tpm_version = TPM_1_2;
static struct libtpms_callbacks swtpm_callbacks;
static struct totals totals;
static int64_t last_reply_ns;

/* Runs before swtpm's main(), and so before its seccomp filter. */
__attribute__((constructor)) static void load(void)
{
    const char *table_path = getenv("SWTPM_TIMING_TABLE");

    if (!intercept_find_libtpms())
        refuse("%s is not swtpm: it does not load libtpms", program_invocation_name);
    imports_check();
    if (getenv("SWTPM_TIMING_PROBE"))
        _exit(dprintf(STDOUT_FILENO, "swtpm-timing plugin loaded\n") < 0);
    if (!table_path)
        refuse("the plugin is preloaded, but SWTPM_TIMING_TABLE names no table");
    pricer = settings_load(table_path);
    reloads = getenv("SWTPM_TIMING_RELOAD");
    trace_open();
    status_open();
    extension_start(getenv("SWTPM_TIMING_EXTENSIONS"));
    saving_open();
    wait_init();
}

EXPORT TPM_RESULT TPMLIB_ChooseTPMVersion(TPMLIB_TPMVersion ver)
{
    TPM_RESULT result = REAL(TPMLIB_ChooseTPMVersion)(ver);

    if (result == TPM_SUCCESS)
        tpm_version = ver == TPMLIB_TPM_VERSION_2 ? TPM_2_0 : TPM_1_2;
    return result;
}

static TPM_RESULT store_state(const unsigned char *data, uint32_t length, uint32_t tpm_number,
                              const char *name)
{
    if (meter_is_running())
        meter_state_stored(length);
    return swtpm_callbacks.tpm_nvram_storedata(data, length, tpm_number, name);
}

static TPM_RESULT load_state(unsigned char **data, uint32_t *length, uint32_t tpm_number,
                             const char *name)
{
    TPM_RESULT result = swtpm_callbacks.tpm_nvram_loaddata(data, length, tpm_number, name);

    if (meter_is_running() && result == TPM_SUCCESS)
        meter_state_loaded(*length);
    return result;
}

/* swtpm calls this once, when it has settled on a TPM version and before it serves anyone. */
EXPORT TPM_RESULT TPMLIB_RegisterCallbacks(struct libtpms_callbacks *callbacks)
{
    const struct table *table = pricer_table(pricer);
    size_t size = (size_t)callbacks->sizeOfStruct;

    if (!settings_fit(pricer, tpm_version))
        refuse("the profile is for TPM %s, but this swtpm is a TPM %s",
               tpm_version_names[table->tpm_version], tpm_version_names[tpm_version]);
    if (size > sizeof swtpm_callbacks)
        refuse("this swtpm has callbacks that the plugin does not know; rebuild the plugin");
    memcpy(&swtpm_callbacks, callbacks, size);
    extension_state_attach(&swtpm_callbacks);

    struct libtpms_callbacks metered = swtpm_callbacks;
    if (metered.tpm_nvram_storedata)
        metered.tpm_nvram_storedata = store_state;
    if (metered.tpm_nvram_loaddata)
        metered.tpm_nvram_loaddata = load_state;
    trace_start(table, tpm_version, REAL(TPMLIB_GetVersion)());
    status_write(table, &totals);
    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    return REAL(TPMLIB_RegisterCallbacks)(&metered);
}

/* A new table starts its seeded sequences, and its faults' counts, from the beginning. */
static bool take_new_table(void)
{
    struct pricer *fresh = reloads ? settings_reload(tpm_version) : NULL;

    if (!fresh)
        return false;
    pricer_free(pricer);
    pricer = fresh;
    fault_counts = (struct fault_counts){0};
    return true;
}

static struct injection inject(const struct table *table, struct bytes request)
{
    char command[NAME_SIZE];

    if (!table->fault_count)
        return (struct injection){0, ANSWER_NONE};
    wire_command_name(tpm_version == TPM_2_0, request, command);
    return fault_inject(table, &fault_counts, command);
}

/* Returns the response of a fault or of an extension; with no data if libtpms is to give it. */
static struct bytes stand_in(const struct table *table, enum answer warning, struct bytes request)
{
    if (warning == ANSWER_NONE)
        return extension_run(table, tpm_version == TPM_2_0, request);
    return fault_response(warning, tpm_version == TPM_2_0);
}

/* Answers in libtpms's place, in the buffer that swtpm keeps from one command to the next. */
static TPM_RESULT answer(struct bytes response, unsigned char **buffer, uint32_t *size,
                         uint32_t *capacity)
{
    if (*capacity < response.size) {
        unsigned char *larger = realloc(*buffer, response.size);

        if (!larger)
            return TPM_SIZE;
        *buffer = larger;
        *capacity = (uint32_t)response.size;
    }
    memcpy(*buffer, response.data, response.size);
    *size = (uint32_t)response.size;
    return TPM_SUCCESS;
}

/*
 * The deadline counts from the command's arrival, so the host's own time is absorbed. A VM's
 * virtual bus takes its share of the chip's time after that.
 */
static struct delivery deliver(const struct table *table, const struct entry *entry)
{
    int64_t chip_ns = entry->charge.ns > table->bus_ns ? entry->charge.ns - table->bus_ns : 0;
    int64_t deadline_ns = entry->arrival_ns + chip_ns + entry->injection.stall_ns;
    const char *interrupted = table->delay ? wait_until(deadline_ns) : NULL;

    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    return (struct delivery){
        .ns = last_reply_ns - entry->arrival_ns,
        .late = table->delay && last_reply_ns > deadline_ns + LATE_NS,
        .interrupted = interrupted,
    };
}

/*
 * swtpm 0.10 sends a TPM2_Shutdown of its own before it resets or ends a TPM. No chip would
 * get it, and QEMU would freeze while it was held. swtpm builds it on the stack, where a client's
 * command never is.
 */
static bool is_swtpms_own_shutdown(struct bytes request)
{
    uintptr_t height = (uintptr_t)request.data - (uintptr_t)__builtin_frame_address(0);

    return height < CALLERS_FRAME_SIZE && wire_code(request) == TPM2_CC_SHUTDOWN;
}

EXPORT TPM_RESULT TPMLIB_Process(unsigned char **respbuffer, uint32_t *resp_size,
                                 uint32_t *respbufsize, unsigned char *command,
                                 uint32_t command_size)
{
    struct bytes request = {command, command_size};

    if (is_swtpms_own_shutdown(request))
        return REAL(TPMLIB_Process)(respbuffer, resp_size, respbufsize, command, command_size);

    struct entry entry = {.seq = ++totals.commands, .arrival_ns = wait_arrival_ns()};
    entry.new_table = take_new_table();
    const struct table *table = pricer_table(pricer);
    entry.injection = inject(table, request);

    struct bytes response = stand_in(table, entry.injection.answer, request);
    meter_begin(tpm_version == TPM_2_0, request);
    TPM_RESULT result = response.data ? answer(response, respbuffer, resp_size, respbufsize)
                                      : REAL(TPMLIB_Process)(respbuffer, resp_size, respbufsize,
                                                             command, command_size);
    struct work *work = meter_end((struct bytes){*respbuffer, result ? 0 : *resp_size});
    if (!response.data && guard_objects(request, work)) {
        result = answer(wire_failure(tpm_version == TPM_2_0), respbuffer, resp_size, respbufsize);
        work = meter_end((struct bytes){*respbuffer, *resp_size});
    }
    extension_finish(request, work);
    work->idle_ns = entry.arrival_ns - last_reply_ns;
    entry.work = work;
    entry.charge = pricer_charge(pricer, work);

    trace_prepare(table, &entry);
    struct delivery delivery = deliver(table, &entry);
    totals.lost += !trace_finish(table, &entry, &delivery);
    totals.late += delivery.late;
    totals.faults += entry.injection.stall_ns || entry.injection.answer != ANSWER_NONE;
    totals.charged_ms += (double)entry.charge.ns / NS_PER_MS;
    status_write(table, &totals);
    return result;
}
