/*
 * A second check after imports.c, for a libtpms that imports all the right functions and does
 * some work without them. Such a command fails: too quick a success would go unnoticed, and ending
 * swtpm would take a running VM's TPM away.
 */
#include "meter/guard.h"

#include <string.h>

#include "meter/meter.h"
#include "swtpm/log.h"

/* These cannot succeed without public-key work. TPM2_Quote and the like can, with an HMAC key. */
static const char *const commands[] = {
    "TPM_CreateWrapKey", "TPM_LoadKey2",        "TPM_MakeIdentity",
    "TPM_Quote",         "TPM_Quote2",          "TPM_Seal",
    "TPM_Sign",          "TPM_TakeOwnership",   "TPM_UnBind",
    "TPM_Unseal",        "TPM2_ECDH_KeyGen",    "TPM2_ActivateCredential",
    "TPM2_ECDH_ZGen",    "TPM2_MakeCredential", "TPM2_RSA_Decrypt",
    "TPM2_RSA_Encrypt",  "TPM2_ZGen_2Phase",    NULL,
};

/* The variant of a TPM2_Sign or TPM2_VerifySignature in which no key was seen. */
static const char *const bare_schemes[] = {"rsassa", "rsapss", "ecdsa", "ecschnorr", NULL};

static bool is_among(const char *const *names, const char *name)
{
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names;
}

static bool needs_public_key_work(struct bytes request, const struct work *work)
{
    return work->rc == 0 &&
           (is_among(commands, work->command) || is_among(bare_schemes, work->variant) ||
            wire_creates_key_pair(request));
}

bool guard_finds_missed_work(struct bytes request, const struct work *work)
{
    const char *missed = meter_missed();

    if (!missed && !meter_saw_public_key_work() && needs_public_key_work(request, work))
        missed = "its public-key work";
    if (missed)
        log_line("failed %s, which would have been charged too little: this libtpms does %s out of "
                 "the plugin's sight",
                 work->command, missed);
    return missed;
}
