/*
 * The blob is: libtpms's own, the persistent part, the volatile part, and a footer.
 * With no state there is no footer either, and the blob is what stock swtpm stores.
 */
#include "extension/state.h"

#include <arpa/inet.h>
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_nvfilename.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

#include "swtpm/intercept.h"
#include "swtpm/refuse.h"

#define MAX_PART_SIZE (32 << 10)

/* libtpms ends its blob with a digest or with a constant, so a guest cannot make this appear. */
#define MAGIC_NAME "swtpm-timing extension state "
#define MAGIC MAGIC_NAME "1\n"

struct footer {
    uint32_t sizes[STATE_PART_COUNT]; /* big-endian */
    char magic[sizeof MAGIC];
};

struct state {
    struct bytes parts[STATE_PART_COUNT];
};

static struct libtpms_callbacks swtpm;
static uint8_t storage[STATE_PART_COUNT][MAX_PART_SIZE];
static struct state current = {{{storage[0], 0}, {storage[1], 0}}};
static bool erasing;

/* A blob has migrated in, and is newer than the one on disk until libtpms stores it. */
static bool migrated_in;

/* Shortens a blob to libtpms's part, and returns the rest. */
static struct state split(const uint8_t *blob, uint32_t *size)
{
    struct state found = {{{blob, 0}, {blob, 0}}};
    struct footer footer;

    if (*size < sizeof footer)
        return found;
    size_t end = *size - sizeof footer;
    memcpy(&footer, blob + end, sizeof footer);
    /* Every version has its number here. libtpms would silently drop a newer version's state. */
    if (memcmp(footer.magic, MAGIC_NAME, strlen(MAGIC_NAME)) == 0 &&
        memcmp(footer.magic, MAGIC, sizeof MAGIC) != 0)
        refuse("the TPM's extension state is newer than this release; upgrade swtpm-timing");
    size_t first = ntohl(footer.sizes[0]);
    size_t second = ntohl(footer.sizes[1]);
    if (memcmp(footer.magic, MAGIC, sizeof MAGIC) != 0 || first > MAX_PART_SIZE ||
        second > MAX_PART_SIZE || first + second > end)
        return found;
    *size = (uint32_t)(end - first - second);
    return (struct state){{{blob + *size, first}, {blob + *size + first, second}}};
}

static void adopt(struct state state)
{
    for (int part = 0; part < STATE_PART_COUNT; part++) {
        current.parts[part].size = erasing ? 0 : state.parts[part].size;
        if (current.parts[part].size)
            memmove(storage[part], state.parts[part].data, current.parts[part].size);
    }
}

static TPM_RESULT store_joined(const uint8_t *own, uint32_t own_size, struct state state)
{
    struct footer footer = {.magic = MAGIC};
    size_t added = state.parts[0].size + state.parts[1].size;

    if (!added)
        return swtpm.tpm_nvram_storedata(own, own_size, 0, TPM_PERMANENT_ALL_NAME);
    size_t size = own_size + added + sizeof footer;
    uint8_t *blob = malloc(size);
    if (!blob)
        return TPM_SIZE;
    uint8_t *end = mempcpy(blob, own, own_size);
    for (int part = 0; part < STATE_PART_COUNT; part++) {
        end = mempcpy(end, state.parts[part].data, state.parts[part].size);
        footer.sizes[part] = htonl((uint32_t)state.parts[part].size);
    }
    memcpy(end, &footer, sizeof footer);
    TPM_RESULT result = swtpm.tpm_nvram_storedata(blob, (uint32_t)size, 0, TPM_PERMANENT_ALL_NAME);
    OPENSSL_cleanse(blob, size);
    free(blob);
    return result;
}

static TPM_RESULT store(const unsigned char *data, uint32_t size, uint32_t tpm_number,
                        const char *name)
{
    if (strcmp(name, TPM_PERMANENT_ALL_NAME) != 0)
        return swtpm.tpm_nvram_storedata(data, size, tpm_number, name);
    migrated_in = false;
    return store_joined(data, size, current);
}

static TPM_RESULT load(unsigned char **data, uint32_t *size, uint32_t tpm_number, const char *name)
{
    TPM_RESULT result = swtpm.tpm_nvram_loaddata(data, size, tpm_number, name);

    if (result != TPM_SUCCESS || strcmp(name, TPM_PERMANENT_ALL_NAME) != 0)
        return result;
    uint32_t whole_size = *size;
    struct state found = split(*data, size);
    if (!migrated_in)
        adopt(found);
    if (erasing && *size != whole_size)
        return swtpm.tpm_nvram_storedata(*data, *size, tpm_number, name);
    return result;
}

EXPORT TPM_RESULT TPMLIB_SetState(enum TPMLIB_StateType st, const unsigned char *buffer,
                                  uint32_t buflen)
{
    if (st != TPMLIB_STATE_PERMANENT)
        return REAL(TPMLIB_SetState)(st, buffer, buflen);
    struct state found = split(buffer, &buflen);
    TPM_RESULT result = REAL(TPMLIB_SetState)(st, buffer, buflen);
    if (result == TPM_SUCCESS) {
        adopt(found);
        migrated_in = true;
    }
    return result;
}

void extension_state_attach(struct libtpms_callbacks *callbacks)
{
    swtpm = *callbacks;
    if (swtpm.tpm_nvram_storedata && swtpm.tpm_nvram_loaddata) {
        callbacks->tpm_nvram_storedata = store;
        callbacks->tpm_nvram_loaddata = load;
    }
}

void extension_state_erase(void)
{
    erasing = true;
}

struct bytes extension_state(int part)
{
    return current.parts[part];
}

static bool same(struct bytes a, struct bytes b)
{
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

bool extension_state_commit(struct bytes persistent, struct bytes volatile_part)
{
    struct state state = {{persistent, volatile_part}};
    unsigned char *blob = NULL;
    uint32_t size = 0;

    if (same(persistent, current.parts[0]) && same(volatile_part, current.parts[1]))
        return true;
    if (persistent.size > MAX_PART_SIZE || volatile_part.size > MAX_PART_SIZE ||
        swtpm.tpm_nvram_loaddata(&blob, &size, 0, TPM_PERMANENT_ALL_NAME) != TPM_SUCCESS)
        return false;
    uint32_t own_size = size;
    split(blob, &own_size);
    bool stored = store_joined(blob, own_size, state) == TPM_SUCCESS;
    if (stored)
        adopt(state);
    OPENSSL_cleanse(blob, size);
    free(blob);
    return stored;
}
