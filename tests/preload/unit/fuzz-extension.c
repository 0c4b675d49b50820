/* The extensions' code between stand-ins for swtpm, libtpms and the runner, which the input plays.
 */
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_nvfilename.h>
#include <setjmp.h>
#include <sys/mman.h>

#include "compiled.h"
#include "extension/extension.h"
#include "extension/runner.c" /* NOLINT: to give it a channel without starting a process */
#include "extension/state.h"
#include "fuzz.h"
#include "meter/meter.h"
#include "price/price.h"
#include "swtpm/intercept.h"
#include "swtpm/log.h"

#define BUFFER_SIZE 256
#define OWN_STATE "what libtpms stores"

static struct bytes script;
static struct bytes disk;
static struct libtpms_callbacks callbacks;
static struct pricer *pricer;
static int runner;
static jmp_buf refused;

static struct bytes next_piece(void)
{
    if (script.size < 2)
        return (struct bytes){script.data, 0};
    size_t size = (size_t)script.data[0] << 8 | script.data[1];
    struct bytes piece = {script.data + 2, size < script.size - 2 ? size : script.size - 2};

    script = (struct bytes){piece.data + piece.size, script.size - 2 - piece.size};
    return piece;
}

/* Of just the right size, so that the sanitizer sees a read past its end. */
static uint8_t *copy_of(struct bytes bytes)
{
    return memcpy(malloc(bytes.size ? bytes.size : 1), bytes.data, bytes.size);
}

void refuse(const char *format, ...)
{
    (void)format;
    longjmp(refused, 1);
}

void log_line(const char *format, ...)
{
    (void)format;
}

/* An empty message, with which the script ends, is taken for the end of the runner. */
const char *wait_for_input(int fd, int64_t deadline_ns)
{
    struct bytes message = next_piece();

    (void)fd;
    (void)deadline_ns;
    while (recv(runner, NULL, 0, MSG_DONTWAIT | MSG_TRUNC) > 0)
        continue;
    require(send(runner, message.data, message.size, 0) >= 0);
    return NULL;
}

static TPM_RESULT process(unsigned char **response, uint32_t *size, uint32_t *capacity,
                          const unsigned char *command, uint32_t command_size)
{
    static unsigned char success[] = {0x80, 0x01, 0, 0, 0, 10, 0, 0, 0, 0};

    if (*response != success)
        free(*response);
    if (libtpms_response.data) {
        *response = copy_of(libtpms_response);
        *size = *capacity = (uint32_t)libtpms_response.size;
        return TPM_SUCCESS;
    }
    *response = success;
    *size = *capacity = sizeof success;
    return command_size && command[0] ? TPM_SUCCESS : TPM_FAIL;
}

static TPM_RESULT set_state(enum TPMLIB_StateType type, const unsigned char *blob, uint32_t size)
{
    (void)type;
    free(copy_of((struct bytes){blob, size}));
    return TPM_SUCCESS;
}

static uint32_t buffer_size(uint32_t wanted, const uint32_t *least, const uint32_t *most)
{
    require(!wanted && !least && !most);
    return BUFFER_SIZE;
}

void *intercept_next(const char *name)
{
    return __extension__(strcmp(name, "TPMLIB_Process") == 0    ? (void *)process
                         : strcmp(name, "TPMLIB_SetState") == 0 ? (void *)set_state
                                                                : (void *)buffer_size);
}

static TPM_RESULT store(const unsigned char *data, uint32_t size, uint32_t number, const char *name)
{
    (void)number;
    (void)name;
    free((void *)disk.data);
    disk = (struct bytes){copy_of((struct bytes){data, size}), size};
    return TPM_SUCCESS;
}

static TPM_RESULT load(unsigned char **data, uint32_t *size, uint32_t number, const char *name)
{
    (void)number;
    (void)name;
    *data = copy_of(disk);
    *size = (uint32_t)disk.size;
    return TPM_SUCCESS;
}

static void set_up(void)
{
    int manifest = memfd_create("manifest", 0);
    char path[NAME_SIZE];
    char *text = compiled_with(SAMPLED, "unfit mldsa_sign_44\n");
    size_t bad_line = 0;
    int ends[2];

    dprintf(manifest, "swtpm-timing-extensions 1\nclaim 1 New\nclaim 349 -\nclaim 324 -\n");
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", manifest);
    extension_start(path);
    callbacks.tpm_nvram_storedata = store;
    callbacks.tpm_nvram_loaddata = load;
    extension_state_attach(&callbacks);
    pricer = pricer_new(text, &bad_line);
    free(text);
    require(pricer && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    channel = ends[0];
    runner = ends[1];
}

/* Returns false if the plugin refuses the blob. */
static bool start_from(struct bytes blob, bool migrated)
{
    static unsigned char *loaded;
    uint32_t size = 0;

    free(loaded);
    loaded = NULL;
    store(blob.data, (uint32_t)blob.size, 0, "");
    if (setjmp(refused))
        return false;
    if (migrated)
        TPMLIB_SetState(TPMLIB_STATE_PERMANENT, disk.data, (uint32_t)disk.size);
    callbacks.tpm_nvram_loaddata(&loaded, &size, 0, TPM_PERMANENT_ALL_NAME);
    require(size <= blob.size);
    return true;
}

static void store_own_state(void)
{
    callbacks.tpm_nvram_storedata((const uint8_t *)OWN_STATE, sizeof OWN_STATE, 0,
                                  TPM_PERMANENT_ALL_NAME);
}

/* Whatever the extensions did, libtpms gets back what it stored, and so do they. */
static void require_round_trip(void)
{
    struct bytes kept = extension_state(STATE_PERSISTENT);
    uint8_t *before = copy_of(kept);
    unsigned char *loaded = NULL;
    uint32_t size = 0;

    callbacks.tpm_nvram_loaddata(&loaded, &size, 0, TPM_PERMANENT_ALL_NAME);
    require(size == sizeof OWN_STATE && memcmp(loaded, OWN_STATE, size) == 0);
    require(extension_state(STATE_PERSISTENT).size == kept.size);
    require(memcmp(extension_state(STATE_PERSISTENT).data, before, kept.size) == 0);
    free(loaded);
    free(before);
}

void fuzz_extension(bool tpm2, bool migrated, struct bytes input)
{
    if (!pricer)
        set_up();
    script = input;
    if (!start_from(next_piece(), migrated))
        return;
    store_own_state();

    struct bytes request = next_piece();
    request.data = copy_of(request);
    struct bytes response = extension_run(pricer_settings(pricer), tpm2, request);
    require(response.size <= BUFFER_SIZE);
    meter_begin(tpm2, request);
    struct work *work = meter_end(response);
    extension_finish(request, work);
    require(pricer_charge(pricer, work).ns >= 0);
    free((void *)request.data);
    require_round_trip();
}
