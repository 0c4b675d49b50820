#include "extension/extension.h"

#include <errno.h>
#include <libtpms/tpm_error.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/tpm2.h"
#include "extension/runner.h"
#include "extension/state.h"
#include "meter/guard.h"
#include "meter/meter.h"
#include "swtpm/intercept.h"
#include "swtpm/log.h"
#include "swtpm/refuse.h"

#define FIRST_LINE "swtpm-timing-extensions 1"
#define MAX_CLAIMS 256
#define MAX_ARGUMENTS 32
#define MAX_COMMAND_SIZE 4096

static struct claim {
    uint32_t code;
    char name[NAME_SIZE]; /* empty for a stock command that is intercepted */
} claims[MAX_CLAIMS];
static size_t claim_count;

/* The command that is being run. */
static struct {
    const struct claim *claim;
    bool tpm2;
    struct work work;
} running;

static bool add_claim(const char *text)
{
    struct claim *claim = &claims[claim_count];
    char *name = NULL;

    if (claim_count == MAX_CLAIMS)
        return false;
    claim->code = (uint32_t)strtoul(text, &name, 10);
    claim_count++;
    return strcmp(name, " -") == 0 || sscanf(name, " %63[A-Za-z0-9_]", claim->name) == 1;
}

void extension_start(const char *manifest_path)
{
    char *arguments[MAX_ARGUMENTS + 1] = {NULL};
    size_t argument_count = 0;
    char *text = NULL;
    size_t capacity = 0;

    if (!manifest_path)
        return;
    FILE *file = fopen(manifest_path, "re");
    if (!file || getdelim(&text, &capacity, '\0', file) < 0)
        refuse("cannot read %s: %s", manifest_path, strerror(errno));
    (void)fclose(file);

    char *rest = text;
    bool whole = strcmp(strsep(&rest, "\n"), FIRST_LINE) == 0;
    while (whole && rest && *rest) {
        char *value = strsep(&rest, "\n");
        const char *key = strsep(&value, " ");

        if (strcmp(key, "erase") == 0)
            extension_state_erase();
        else if (value && strcmp(key, "argument") == 0 && argument_count < MAX_ARGUMENTS)
            arguments[argument_count++] = value;
        else
            whole = value && strcmp(key, "claim") == 0 && add_claim(value);
    }
    if (!whole)
        refuse("%s is damaged, or another version of swtpm-timing wrote it", manifest_path);
    if (argument_count)
        runner_start(arguments);
    free(text);
}

static const struct claim *claim_of(struct bytes request)
{
    for (size_t i = 0; i < claim_count && request.size >= HEADER_SIZE; i++) {
        if (claims[i].code == wire_code(request))
            return &claims[i];
    }
    return NULL;
}

bool extension_adds(struct bytes request)
{
    const struct claim *claim = claim_of(request);

    return claim && claim->name[0];
}

static struct bytes fail(const char *cause, size_t length)
{
    log_line("an extension failed command %#x: %.*s", running.claim->code, (int)length, cause);
    return wire_failure(running.tpm2);
}

static struct bytes run_in_libtpms(struct bytes request)
{
    static unsigned char *response;
    static uint32_t capacity;
    unsigned char command[MAX_COMMAND_SIZE]; /* libtpms may decrypt in place */
    uint32_t size = 0;

    if (request.size > sizeof command)
        return wire_failure(running.tpm2);
    memcpy(command, request.data, request.size);
    if (REAL(TPMLIB_Process)(&response, &size, &capacity, command, (uint32_t)request.size))
        return wire_failure(running.tpm2);
    return (struct bytes){response, size};
}

/*
 * A new command must fail before TPM_Startup and in failure mode, and must end an exclusive
 * session, as any other does. A request for no random bytes has just these effects.
 */
static struct bytes check_tpm_is_ready(void)
{
    static const uint8_t tpm12[] = {0x00, 0xc1, 0, 0, 0, 14, 0, 0, 0x00, 0x46, 0, 0, 0, 0};
    static const uint8_t tpm2[] = {0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x7b, 0, 0};

    return run_in_libtpms(running.tpm2 ? (struct bytes){tpm2, sizeof tpm2}
                                       : (struct bytes){tpm12, sizeof tpm12});
}

/* A command inside the TPM crosses no bus, so only its ops count. */
static void add_ops(uint32_t *sum, const uint32_t *counts)
{
    for (int op = OP_OUT_BYTE + 1; op < OP_COUNT; op++)
        sum[op] += counts[op];
}

static struct bytes call(struct bytes request)
{
    meter_begin(running.tpm2, request);
    struct bytes response = run_in_libtpms(request);
    const struct work *work = meter_end(response);

    add_ops(running.work.counts, work->counts);
    if (wire_code(request) == running.claim->code)
        memcpy(running.work.variant, work->variant, NAME_SIZE);
    return guard_finds_missed_work(request, work) ? wire_failure(running.tpm2) : response;
}

static struct bytes conclude(const struct settings *settings, const struct message *done)
{
    static const char too_long[] = "its response does not fit into the TPM's buffer";
    static const char mismatch[] = "it is of another version than the plugin";
    static const char not_stored[] = "its state could not be stored";
    uint32_t counts[OP_COUNT];

    if (done->parts[3].size != sizeof counts)
        return fail(mismatch, sizeof mismatch);
    memcpy(counts, done->parts[3].data, sizeof counts);
    for (int op = 0; op < OP_COUNT; op++) {
        if (counts[op] && settings->costs[op].exceeds_ram)
            return wire_error(running.tpm2, TPM_RESOURCES, TPM2_RC_MEMORY);
    }
    add_ops(running.work.counts, counts);
    if (done->parts[0].size > REAL(TPMLIB_SetBufferSize)(0, NULL, NULL))
        return fail(too_long, sizeof too_long);
    if (!extension_state_commit(done->parts[1], done->parts[2]))
        return fail(not_stored, sizeof not_stored);
    return done->parts[0];
}

struct bytes extension_run(const struct settings *settings, bool tpm2, struct bytes request)
{
    struct message message = {
        MESSAGE_RUN,
        {request,
         extension_state(STATE_PERSISTENT),
         extension_state(STATE_VOLATILE),
         {(const uint8_t *)settings->header, strlen(settings->header)}},
    };

    running.claim = claim_of(request);
    running.tpm2 = tpm2;
    if (!running.claim)
        return (struct bytes){NULL, 0};
    if (running.claim->name[0]) {
        struct bytes response = check_tpm_is_ready();

        if (wire_code(response) != 0)
            return response;
    }
    const char *cause = runner_begin();
    while (!cause && !(cause = runner_send(&message)) && !(cause = runner_receive(&message))) {
        if (message.kind == MESSAGE_DONE)
            return conclude(settings, &message);
        if (message.kind != MESSAGE_CALL)
            return fail((const char *)message.parts[0].data, message.parts[0].size);
        message = (struct message){MESSAGE_RESULT, {call(message.parts[0])}};
    }
    return fail(cause, strlen(cause));
}

static void end_volatile_state(void)
{
    struct bytes emptied = {extension_state(STATE_VOLATILE).data, 0};

    extension_state_commit(extension_state(STATE_PERSISTENT), emptied);
}

void extension_finish(struct bytes request, struct work *work)
{
    const struct claim *claim = claim_of(request);

    if (work->rc == 0 &&
        (strcmp(work->command, "TPM_Startup") == 0 || strcmp(work->command, "TPM2_Startup") == 0))
        end_volatile_state();
    if (!claim)
        return;
    add_ops(work->counts, running.work.counts);
    if (claim->name[0]) {
        memcpy(work->command, claim->name, NAME_SIZE);
        work->template_id = 0;
    }
    if (claim->name[0] || running.work.variant[0])
        memcpy(work->variant, running.work.variant, NAME_SIZE);
    running.work = (struct work){0};
}
