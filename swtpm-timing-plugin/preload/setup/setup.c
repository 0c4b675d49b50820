#include "setup/setup.h"

#include <errno.h>
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_nvfilename.h>
#include <openssl/crypto.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "setup/steps.h"
#include "swtpm/intercept.h"
#include "swtpm/refuse.h"

static char *steps;
static struct libtpms_callbacks swtpm;
static bool runs_last, is_running, was_new;

/* The state as libtpms last stored it during the steps. */
static unsigned char *held;
static uint32_t held_size;

void setup_open(const char *path, bool is_under_swtpm_setup)
{
    size_t capacity = 0;

    runs_last = is_under_swtpm_setup;
    if (!path)
        return;
    FILE *file = fopen(path, "re");
    if (!file || getdelim(&steps, &capacity, '\0', file) < 0)
        refuse("cannot read %s: %s", path, strerror(errno));
    (void)fclose(file);
}

static unsigned char *copy_of(const unsigned char *data, uint32_t size)
{
    unsigned char *copy = malloc(size);

    if (!copy)
        refuse("cannot set up the new TPM: out of memory");
    return memcpy(copy, data, size);
}

static void discard(unsigned char *state, uint32_t size)
{
    if (state)
        OPENSSL_cleanse(state, size);
    free(state);
}

static TPM_RESULT store(const unsigned char *data, uint32_t size, uint32_t tpm_number,
                        const char *name)
{
    if (!is_running || strcmp(name, TPM_PERMANENT_ALL_NAME) != 0)
        return swtpm.tpm_nvram_storedata(data, size, tpm_number, name);
    discard(held, held_size);
    held = copy_of(data, size);
    held_size = size;
    return TPM_SUCCESS;
}

static TPM_RESULT load(unsigned char **data, uint32_t *size, uint32_t tpm_number, const char *name)
{
    if (!held || strcmp(name, TPM_PERMANENT_ALL_NAME) != 0)
        return swtpm.tpm_nvram_loaddata(data, size, tpm_number, name);
    *data = copy_of(held, held_size);
    *size = held_size;
    return TPM_SUCCESS;
}

void setup_attach(struct libtpms_callbacks *callbacks)
{
    swtpm = *callbacks;
    if (steps) {
        callbacks->tpm_nvram_storedata = store;
        callbacks->tpm_nvram_loaddata = load;
    }
}

static void run_steps(void)
{
    is_running = true;
    if (REAL(TPMLIB_MainInit)() != TPM_SUCCESS)
        refuse("cannot set up the new TPM: libtpms did not start");
    steps_run(steps);
    REAL(TPMLIB_Terminate)();
    is_running = false;
    if (swtpm.tpm_nvram_storedata(held, held_size, 0, TPM_PERMANENT_ALL_NAME) != TPM_SUCCESS)
        refuse("cannot store the new TPM's state");
    discard(held, held_size);
    free(steps);
    held = NULL;
    steps = NULL;
}

void setup_before_start(void)
{
    unsigned char *state = NULL;
    uint32_t size = 0;

    /* This also finds a state that has migrated in, and is not stored yet. */
    was_new = steps && REAL(TPMLIB_GetState)(TPMLIB_STATE_PERMANENT, &state, &size) == TPM_RETRY;
    discard(state, size);
    if (was_new && !runs_last)
        run_steps();
}

void setup_after_end(void)
{
    if (was_new && steps)
        run_steps();
}

/* swtpm 0.10 refuses its --profile unless libtpms says that the state is new. */
EXPORT TPM_BOOL TPMLIB_WasManufactured(void)
{
    return was_new || REAL(TPMLIB_WasManufactured)();
}
