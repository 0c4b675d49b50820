/*
 * Stands between swtpm and libtpms. Start at TPMLIB_Process, at the end of this file.
 *
 * The environment switches the plugin on. Only the first variable is needed.
 *   SWTPM_TIMING_TABLE       the compiled settings, from swtpm_timing/launch/compiler.py
 *   SWTPM_TIMING_RELOAD      if set, look for new settings before each command
 *   SWTPM_TIMING_TRACE       a file that gets a line for each command
 *   SWTPM_TIMING_RECENT      a file that holds the latest such lines
 *   SWTPM_TIMING_STATUS      a file that holds the running totals
 *   SWTPM_TIMING_EXTENSIONS  the manifest, from swtpm_timing/launch/extension_files.py
 *   SWTPM_TIMING_SETUP       the steps for a new TPM, from swtpm_timing/launch/new_tpm.py
 *   SWTPM_TIMING_SETUP_LAST  if set, run them when swtpm_setup has done its own
 *   SWTPM_TIMING_SAVING      a FIFO that holds a byte while the VM is being saved or migrated
 *   SWTPM_TIMING_CRB         if set, refuse a save that would lose a reply
 *   SWTPM_TIMING_UNTIMED     while this file exists, no command has a fault, a charge or a line
 *   SWTPM_TIMING_SHUT_DOWN   if set, a TPM 2.0 gets TPM2_Shutdown before it is switched off
 *   SWTPM_TIMING_PROBE       if set, say that the plugin has loaded and can meter, and exit
 */
#include <errno.h>
#include <libtpms/tpm_library.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "admit/fault.h"
#include "admit/reload.h"
#include "common/clock.h"
#include "common/tpm2.h"
#include "extension/extension.h"
#include "extension/runner.h"
#include "meter/guard.h"
#include "meter/imports.h"
#include "meter/meter.h"
#include "persona/answers.h"
#include "persona/room.h"
#include "price/price.h"
#include "record/status.h"
#include "record/trace.h"
#include "setup/setup.h"
#include "swtpm/bus.h"
#include "swtpm/callbacks.h"
#include "swtpm/exchange.h"
#include "swtpm/intercept.h"
#include "swtpm/refuse.h"
#include "swtpm/saving.h"
#include "swtpm/wait.h"

/* A reply that leaves this long after its deadline is marked as late. */
#define LATE_NS NS_PER_MS

static struct pricer *pricer;
static struct persona persona; /* that of the first settings: it never changes while a TPM runs */
static struct needs needs;     /* of the present command */
static struct fault_counts fault_counts;
static struct totals totals;
static int64_t last_reply_ns;
static const char *untimed_flag;
static bool has_had_command;

/* Runs before swtpm's main(), and so before its seccomp filter. */
__attribute__((constructor)) static void load(void)
{
    if (!intercept_find_libtpms())
        refuse("%s is not swtpm: it does not load libtpms", program_invocation_name);
    imports_check();
    if (getenv("SWTPM_TIMING_PROBE"))
        _exit(dprintf(STDOUT_FILENO, "swtpm-timing plugin loaded\n") < 0);
    pricer = reload_first();
    persona = pricer_settings(pricer)->persona;
    meter_longest_pss_salt = persona_property(&persona, QUIRK_LONGEST_PSS_SALT, 0);
    setup_open(getenv("SWTPM_TIMING_SETUP"), getenv("SWTPM_TIMING_SETUP_LAST"));
    trace_open();
    status_open();
    extension_start(getenv("SWTPM_TIMING_EXTENSIONS"));
    saving_open();
    untimed_flag = getenv("SWTPM_TIMING_UNTIMED");
    wait_init(trace_begin);
}

/* swtpm calls this once, when it has settled on a TPM version and before it serves anyone. */
EXPORT TPM_RESULT TPMLIB_RegisterCallbacks(struct libtpms_callbacks *callbacks)
{
    const struct settings *settings = pricer_settings(pricer);

    if (!settings_fit(settings, swtpm_version()))
        refuse("the profile is for TPM %s, but this swtpm is a TPM %s",
               tpm_version_names[settings->tpm_version], tpm_version_names[swtpm_version()]);
    trace_describe(settings, swtpm_version(), REAL(TPMLIB_GetVersion)());
    status_write(settings, &totals);
    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    return swtpm_register_callbacks(callbacks);
}

EXPORT TPM_RESULT TPMLIB_MainInit(void)
{
    runner_tell_account();
    setup_before_start();
    fault_counts.until_reset = NULL;
    return REAL(TPMLIB_MainInit)();
}

/* Without TPM2_Shutdown, a TPM counts a failed password at its next start. */
EXPORT void TPMLIB_Terminate(void)
{
    unsigned char shutdown[] = {0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x45, 0, 0};
    unsigned char *response = NULL;
    uint32_t size = 0;
    uint32_t capacity = 0;

    if (has_had_command && swtpm_is_tpm2() && getenv("SWTPM_TIMING_SHUT_DOWN"))
        REAL(TPMLIB_Process)(&response, &size, &capacity, shutdown, sizeof shutdown);
    free(response);
    has_had_command = false;
    REAL(TPMLIB_Terminate)();
    setup_after_end();
}

static void inject_fault(struct entry *entry, struct bytes request)
{
    struct pricer *fresh = reload_if_changed(swtpm_version());

    /* New settings start their seeded sequences, and their faults' counts, from the beginning. */
    if (fresh) {
        pricer_free(pricer);
        pricer = fresh;
        fault_counts = (struct fault_counts){0};
        entry->new_settings = true;
    }
    entry->injection = fault_inject(pricer_settings(pricer), &fault_counts, swtpm_is_tpm2(),
                                    request, entry->arrival_ns);
    fault_extend(entry->injection.pcrs, swtpm_is_tpm2());
}

/* Returns a response to give in place of running the command, or no data if it is to run. */
static struct bytes admit(struct entry *entry, struct bytes request)
{
    if (swtpm_is_tpm2()) {
        needs_read(request, &needs);
        room_add_needs(request, &needs);
        entry->needs = &needs;
    }
    const struct answer *answer = entry->injection.answer;
    if (answer)
        return wire_error(swtpm_is_tpm2(), answer->codes[0], answer->codes[1]);
    if (persona.is_on && !extension_adds(request))
        entry->unmet = needs_first_unmet(&needs, &persona);
    if (entry->unmet)
        return wire_error(true, 0, answer_refusal(&persona, request, entry->unmet));
    return (struct bytes){NULL, 0};
}

/* An extension's calls of libtpms are metered one by one, so it runs before the meter begins. */
static void run(struct exchange *exchange, struct bytes substitute_response)
{
    if (!substitute_response.data)
        substitute_response =
            extension_run(pricer_settings(pricer), swtpm_is_tpm2(), exchange->request);
    meter_begin(swtpm_is_tpm2(), exchange->request);
    if (substitute_response.data)
        exchange_substitute(exchange, substitute_response);
    else if (persona.is_on)
        answer_as(&persona, &needs, exchange);
    else
        exchange_run_in_libtpms(exchange);
}

static const struct work *meter(struct exchange *exchange, const struct entry *entry)
{
    struct work *work = meter_end(exchange_response(exchange));

    if (!exchange->is_substituted && guard_finds_missed_work(exchange->request, work)) {
        exchange_substitute(exchange, wire_failure(swtpm_is_tpm2()));
        work = meter_end(exchange_response(exchange));
    }
    extension_finish(exchange->request, work);
    work->idle_ns = entry->arrival_ns - last_reply_ns;
    return work;
}

/* Returns how long a driver waits for a command. */
static int64_t timeout_ns(const struct settings *settings, const char *command)
{
    for (size_t i = 0; i < settings->timeout_count; i++) {
        const struct timeout *timeout = &settings->timeouts[i];

        if (timeout->command[0] == '*' || strcmp(timeout->command, command) == 0)
            return timeout->ns;
    }
    return INT64_MAX;
}

/*
 * The deadline counts from the command's arrival, so the host's own time is absorbed. A VM's
 * virtual bus takes its share of the chip's time after that.
 */
static struct delivery wait_for_deadline(const struct entry *entry, struct exchange *exchange)
{
    const struct settings *settings = pricer_settings(pricer);
    int64_t bus_ns = settings->bus_ns + bus_of_client_ns();
    int64_t chip_ns = entry->charge.ns > bus_ns ? entry->charge.ns - bus_ns : 0;
    int64_t wait_ns = chip_ns + entry->injection.stall_ns;
    int64_t most_ns = timeout_ns(settings, entry->work->command);
    int64_t deadline_ns = entry->arrival_ns + (wait_ns < most_ns ? wait_ns : most_ns);

    trace_prepare(settings, entry);
    const char *interrupted = settings->delay ? wait_until(deadline_ns) : NULL;
    if (wait_ns > most_ns && !interrupted) {
        interrupted = "time-out";
        exchange_substitute(
            exchange, wire_error(swtpm_is_tpm2(), TSS2_TCTI_RC_IO_ERROR, TSS2_TCTI_RC_IO_ERROR));
    }
    last_reply_ns = clock_ns(CLOCK_MONOTONIC);
    return (struct delivery){
        .ns = last_reply_ns - entry->arrival_ns,
        .late = settings->delay && last_reply_ns > deadline_ns + LATE_NS,
        .interrupted = interrupted,
    };
}

static void record(const struct entry *entry, const struct delivery *delivery)
{
    totals.lost += !trace_finish(pricer_settings(pricer), entry, delivery);
    totals.late += delivery->late;
    totals.faults += fault_name(entry->injection) != NULL;
    totals.charged_ms += (double)entry->charge.ns / NS_PER_MS;
    status_write(pricer_settings(pricer), &totals);
}

EXPORT TPM_RESULT TPMLIB_Process(unsigned char **respbuffer, uint32_t *resp_size,
                                 uint32_t *respbufsize, unsigned char *command,
                                 uint32_t command_size)
{
    struct exchange exchange = {{command, command_size}, respbuffer, resp_size, respbufsize, 0, 0};

    if (exchange_is_swtpms_own(&exchange))
        return exchange_run_in_libtpms(&exchange);
    struct entry entry = {.arrival_ns = wait_arrival_ns()};
    bool is_timed = !untimed_flag || access(untimed_flag, F_OK) != 0;

    has_had_command = true;
    if (is_timed)
        inject_fault(&entry, exchange.request);
    struct bytes substitute_response = admit(&entry, exchange.request);
    run(&exchange, substitute_response);
    entry.work = meter(&exchange, &entry);
    if (entry.needs)
        room_note(exchange.request, exchange_response(&exchange));
    if (!is_timed) {
        last_reply_ns = clock_ns(CLOCK_MONOTONIC);
        return exchange.result;
    }
    entry.seq = ++totals.commands;
    entry.subject = subject_of(exchange.request, exchange_response(&exchange), entry.needs);
    entry.charge = pricer_charge(pricer, entry.work);
    struct delivery delivery = wait_for_deadline(&entry, &exchange);
    record(&entry, &delivery);
    return exchange.result;
}
