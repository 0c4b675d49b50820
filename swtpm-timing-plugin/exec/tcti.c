/*
 * A TCTI for tpm2-tss that reaches our TPM where no supervisor can give a program the devices: in
 * a test's own process, and on an old kernel. It takes the place of the default and the device
 * TCTI.
 *
 * The structures are those of the TCG's TCTI specification, version 2.
 */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "device.h"

#define MAGIC UINT64_C(0x737774706d2d7469)
#define HEADER_SIZE 10
#define MAX_MESSAGE_SIZE 4096

enum {
    SUCCESS = 0,
    NOT_IMPLEMENTED = 0xa0002,
    BAD_REFERENCE = 0xa0005,
    INSUFFICIENT_BUFFER = 0xa0006,
    BAD_SEQUENCE = 0xa0007,
    TRY_AGAIN = 0xa0009,
    IO_ERROR = 0xa000a,
};

struct tcti {
    uint64_t magic;
    uint32_t version;
    uint32_t (*transmit)(struct tcti *, size_t, const uint8_t *);
    uint32_t (*receive)(struct tcti *, size_t *, uint8_t *, int32_t);
    void (*finalize)(struct tcti *);
    uint32_t (*cancel)(struct tcti *);
    uint32_t (*get_poll_handles)(struct tcti *, struct pollfd *, size_t *);
    uint32_t (*set_locality)(struct tcti *, uint8_t);
    uint32_t (*make_sticky)(struct tcti *, uint32_t *, uint8_t);

    int socket;
    bool awaits_response;
};

struct tcti_info {
    uint32_t version;
    const char *name;
    const char *description;
    const char *config_help;
    uint32_t (*init)(struct tcti *, size_t *, const char *);
};

uint32_t Tss2_Tcti_Device_Init(struct tcti *tcti, size_t *size, const char *config);
const struct tcti_info *Tss2_Tcti_Info(void);

static uint32_t transmit(struct tcti *tcti, size_t size, const uint8_t *command)
{
    if (!command)
        return BAD_REFERENCE;
    if (tcti->awaits_response)
        return BAD_SEQUENCE;
    if (TEMP_FAILURE_RETRY(send(tcti->socket, command, size, MSG_NOSIGNAL)) != (ssize_t)size)
        return IO_ERROR;
    tcti->awaits_response = true;
    return SUCCESS;
}

static uint32_t receive(struct tcti *tcti, size_t *size, uint8_t *response, int32_t timeout_ms)
{
    struct pollfd ready = {tcti->socket, POLLIN, 0};
    uint8_t whole[MAX_MESSAGE_SIZE];

    if (!size)
        return BAD_REFERENCE;
    if (!tcti->awaits_response)
        return BAD_SEQUENCE;
    if (TEMP_FAILURE_RETRY(poll(&ready, 1, timeout_ms)) == 0)
        return TRY_AGAIN;
    ssize_t length = recv(tcti->socket, whole, sizeof whole, MSG_PEEK);
    if (length < HEADER_SIZE) {
        tcti->awaits_response = false;
        return IO_ERROR;
    }
    size_t room = *size;
    *size = (size_t)length;
    if (!response)
        return SUCCESS;
    if (room < *size)
        return INSUFFICIENT_BUFFER;
    tcti->awaits_response = false;
    return recv(tcti->socket, response, room, 0) == length ? SUCCESS : IO_ERROR;
}

static void finalize(struct tcti *tcti)
{
    close(tcti->socket);
    tcti->socket = -1;
}

static uint32_t get_poll_handles(struct tcti *tcti, struct pollfd *handles, size_t *count)
{
    if (!count)
        return BAD_REFERENCE;
    if (handles && *count < 1)
        return INSUFFICIENT_BUFFER;
    *count = 1;
    if (handles)
        *handles = (struct pollfd){tcti->socket, POLLIN | POLLOUT, 0};
    return SUCCESS;
}

/* Linux's devices can do none of these three. */
static uint32_t cancel(struct tcti *tcti)
{
    (void)tcti;
    return NOT_IMPLEMENTED;
}

static uint32_t set_locality(struct tcti *tcti, uint8_t locality)
{
    (void)locality;
    return cancel(tcti);
}

static uint32_t make_sticky(struct tcti *tcti, uint32_t *handle, /* NOLINT: the TCG's signature */
                            uint8_t sticky)
{
    (void)handle;
    return set_locality(tcti, sticky);
}

/* The name of a device means the socket of that name beside the link by which this was loaded. */
static void find_socket(const char *config, struct sockaddr_un *address)
{
    static const char anchor;
    const char *name = config && strcmp(config, "/dev/tpm0") == 0 ? "tpm0" : "tpmrm0";
    Dl_info own;

    if (config && *config && strncmp(config, "/dev/tpm", strlen("/dev/tpm")) != 0)
        (void)snprintf(address->sun_path, sizeof address->sun_path, "%s", config);
    else if (dladdr(&anchor, &own) && strrchr(own.dli_fname, '/'))
        (void)snprintf(address->sun_path, sizeof address->sun_path, "%.*s/dev/%s",
                       (int)(strrchr(own.dli_fname, '/') - own.dli_fname), own.dli_fname, name);
}

/* tpm2-tss's device TCTI begins with this command, to see if a response can be read in parts. */
static void send_first_command(struct tcti *tcti)
{
    static const uint8_t get_random[] = {0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x7b, 0, 8};
    uint8_t response[MAX_MESSAGE_SIZE];
    size_t size = sizeof response;

    if (transmit(tcti, sizeof get_random, get_random) == SUCCESS)
        receive(tcti, &size, response, -1);
}

/* This succeeds even without a TPM, since tpm2-tss would otherwise go on to the host's own. */
uint32_t Tss2_Tcti_Device_Init(struct tcti *tcti, size_t *size, const char *config)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    if (!tcti && !size)
        return BAD_REFERENCE;
    if (!tcti) {
        *size = sizeof *tcti;
        return SUCCESS;
    }
    *tcti = (struct tcti){
        MAGIC,        2,           transmit, receive, finalize, cancel, get_poll_handles,
        set_locality, make_sticky, -1,       false};
    find_socket(config, &address);
    tcti->socket = device_open(address.sun_path);
    if (tcti->socket >= 0)
        send_first_command(tcti);
    else
        (void)fprintf(stderr, "swtpm-timing: no TPM is at %s: %s\n", address.sun_path,
                      strerror(errno));
    return SUCCESS;
}

const struct tcti_info *Tss2_Tcti_Info(void)
{
    static const struct tcti_info info = {
        2,
        "tcti-swtpm-timing",
        "The TPM that swtpm-timing provides.",
        "The path of its socket, /dev/tpmrm0 or /dev/tpm0.",
        Tss2_Tcti_Device_Init,
    };

    return &info;
}
