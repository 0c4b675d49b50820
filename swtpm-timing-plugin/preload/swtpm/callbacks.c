#include "swtpm/callbacks.h"

#include <libtpms/tpm_error.h>
#include <string.h>

#include "extension/state.h"
#include "meter/meter.h"
#include "setup/setup.h"
#include "swtpm/intercept.h"
#include "swtpm/refuse.h"

static bool is_tpm2;
static struct libtpms_callbacks swtpm;

EXPORT TPM_RESULT TPMLIB_ChooseTPMVersion(TPMLIB_TPMVersion ver)
{
    TPM_RESULT result = REAL(TPMLIB_ChooseTPMVersion)(ver);

    if (result == TPM_SUCCESS)
        is_tpm2 = ver == TPMLIB_TPM_VERSION_2;
    return result;
}

enum tpm_version swtpm_version(void)
{
    return is_tpm2 ? TPM_2_0 : TPM_1_2;
}

bool swtpm_is_tpm2(void)
{
    return is_tpm2;
}

static TPM_RESULT store_state(const unsigned char *data, uint32_t length, uint32_t tpm_number,
                              const char *name)
{
    if (meter_is_running())
        meter_state_stored(length);
    return swtpm.tpm_nvram_storedata(data, length, tpm_number, name);
}

static TPM_RESULT load_state(unsigned char **data, uint32_t *length, uint32_t tpm_number,
                             const char *name)
{
    TPM_RESULT result = swtpm.tpm_nvram_loaddata(data, length, tpm_number, name);

    if (meter_is_running() && result == TPM_SUCCESS)
        meter_state_loaded(*length);
    return result;
}

TPM_RESULT swtpm_register_callbacks(const struct libtpms_callbacks *callbacks)
{
    size_t size = (size_t)callbacks->sizeOfStruct;

    if (size > sizeof swtpm)
        refuse("this swtpm has callbacks that the plugin does not know; rebuild the plugin");
    memcpy(&swtpm, callbacks, size);
    setup_attach(&swtpm);
    extension_state_attach(&swtpm);

    struct libtpms_callbacks metered = swtpm;
    if (metered.tpm_nvram_storedata)
        metered.tpm_nvram_storedata = store_state;
    if (metered.tpm_nvram_loaddata)
        metered.tpm_nvram_loaddata = load_state;
    return REAL(TPMLIB_RegisterCallbacks)(&metered);
}
