/*
 * Stands between swtpm and libtpms. Start at TPMLIB_Process: meter, price, wait, trace.
 *
 * The environment switches it on:
 *   SWTPM_TIMING_TABLE   the file that swtpm_timing/table.py wrote
 *   SWTPM_TIMING_TRACE   optional: a file that gets a line for each command
 *   SWTPM_TIMING_STATUS  optional: a file that holds the running totals
 *   SWTPM_TIMING_PROBE   if set, say that the plugin has loaded, and exit
 */
#include <errno.h>
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_library.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clock.h"
#include "intercept.h"
#include "meter.h"
#include "price.h"
#include "refuse.h"
#include "trace.h"
#include "wait.h"

/* A reply that leaves this long after its deadline is marked as late. */
#define LATE_NS NS_PER_MS

static struct pricer *pricer;
static enum tpm_version tpm_version = TPM_1_2;
static struct libtpms_callbacks swtpm_callbacks;
static int64_t last_reply_ns;

static struct pricer *load_table(const char *path)
{
    FILE *file = fopen(path, "re");
    char *text = calloc(1, TABLE_MAX_BYTES + 1);
    size_t bad_line = 0;

    if (!file || !text || (fread(text, 1, TABLE_MAX_BYTES, file) == 0 && ferror(file)))
        refuse("cannot read %s: %s", path, strerror(errno));
    struct pricer *loaded = pricer_new(text, &bad_line);
    if (!loaded)
        refuse("%s, line %zu: the table is damaged, or another version of swtpm-timing wrote it",
               path, bad_line);
    free(text);
    (void)fclose(file);
    return loaded;
}

/* Runs before swtpm's main(), and so before its seccomp filter. */
__attribute__((constructor)) static void load(void)
{
    const char *table_path = getenv("SWTPM_TIMING_TABLE");

    if (!intercept_find_libtpms())
        refuse("%s is not swtpm: it does not load libtpms", program_invocation_name);
    if (getenv("SWTPM_TIMING_PROBE"))
        _exit(dprintf(STDOUT_FILENO, "swtpm-timing plugin loaded\n") < 0);
    if (!table_path)
        refuse("the plugin is preloaded, but SWTPM_TIMING_TABLE names no table");
    pricer = load_table(table_path);
    trace_open(pricer_table(pricer), getenv("SWTPM_TIMING_TRACE"), getenv("SWTPM_TIMING_STATUS"));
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
    enum tpm_version wanted = pricer_table(pricer)->tpm_version;
    size_t size = (size_t)callbacks->sizeOfStruct;

    if (wanted != TPM_EITHER && wanted != tpm_version)
        refuse("the profile is for TPM %s, but this swtpm is a TPM %s", tpm_version_names[wanted],
               tpm_version_names[tpm_version]);
    if (size > sizeof swtpm_callbacks)
        refuse("this swtpm has callbacks that the plugin does not know; rebuild the plugin");
    memcpy(&swtpm_callbacks, callbacks, size);

    struct libtpms_callbacks metered = swtpm_callbacks;
    if (metered.tpm_nvram_storedata)
        metered.tpm_nvram_storedata = store_state;
    if (metered.tpm_nvram_loaddata)
        metered.tpm_nvram_loaddata = load_state;
    trace_start(tpm_version, REAL(TPMLIB_GetVersion)());
    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    return REAL(TPMLIB_RegisterCallbacks)(&metered);
}

EXPORT TPM_RESULT TPMLIB_Process(unsigned char **respbuffer, uint32_t *resp_size,
                                 uint32_t *respbufsize, unsigned char *command,
                                 uint32_t command_size)
{
    int64_t arrival_ns = clock_ns(CLOCK_MONOTONIC);
    bool delay = pricer_table(pricer)->delay;

    meter_begin(tpm_version == TPM_2_0, (struct bytes){command, command_size});
    TPM_RESULT result =
        REAL(TPMLIB_Process)(respbuffer, resp_size, respbufsize, command, command_size);
    struct work *work = meter_end((struct bytes){*respbuffer, result ? 0 : *resp_size});
    work->idle_ns = arrival_ns - last_reply_ns;

    struct charge charge = pricer_charge(pricer, work);
    trace_prepare(work, &charge, arrival_ns);

    /* The deadline counts from the arrival, so the host's own time is absorbed. */
    struct delivery delivery = {.interrupted = delay ? wait_until(arrival_ns + charge.ns) : NULL};
    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    delivery.ns = last_reply_ns - arrival_ns;
    delivery.late = delay && delivery.ns > charge.ns + LATE_NS;
    trace_finish(&delivery);
    return result;
}
