/*
 * Keeps a held reply from spoiling a save, a snapshot or a migration.
 *
 * QEMU writes out a VM's memory, then waits for the TPM's reply, then asks for the TPM's state. It
 * tells swtpm nothing before that. The buffer of a CRB is memory, so a reply that comes after its
 * page has gone is lost, and the restored guest reads its own request instead.
 *
 * So libvirt/save-watcher.c keeps a byte in a FIFO while libvirt does such a job, and no
 * reply is held meanwhile. If the byte comes too late, the state is refused: the job then
 * fails, and the VM runs on.
 */
#include "swtpm/saving.h"

#include <errno.h>
#include <fcntl.h>
#include <libtpms/tpm_error.h>
#include <libtpms/tpm_library.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "swtpm/intercept.h"
#include "swtpm/log.h"
#include "swtpm/refuse.h"

/* A request for the state that comes this soon after a reply means that QEMU was waiting for it. */
#define AWAITED_NS (50 * NS_PER_MS)

/* With no warning of the job, a reply may also have left in a migration's last pass of 300 ms. */
#define LAST_PASS_NS NS_PER_S

static int fifo = -1;
static bool is_crb;
static int64_t released_ns;

void saving_open(void)
{
    const char *path = getenv("SWTPM_TIMING_SAVING");

    is_crb = getenv("SWTPM_TIMING_CRB");
    if (!path)
        return;
    fifo = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fifo < 0)
        refuse("cannot read %s: %s", path, strerror(errno));
}

int saving_fd(void)
{
    return fifo;
}

bool saving_is_under_way(void)
{
    struct pollfd watched = {fifo, POLLIN, 0};

    if (fifo < 0 || ppoll(&watched, 1, &(struct timespec){0}, NULL) <= 0)
        return false;
    if (watched.revents == POLLIN)
        return true;
    /* The save watcher has died, and a byte that it left must not switch the waits off for good. */
    close(fifo);
    fifo = -1;
    return false;
}

void saving_note_release(void)
{
    released_ns = clock_ns(CLOCK_MONOTONIC);
}

/* swtpm calls this when QEMU asks for the TPM's state. */
EXPORT TPM_RESULT TPMLIB_VolatileAll_Store(unsigned char **buffer, uint32_t *buflen)
{
    int64_t unsafe_ns = saving_is_under_way() ? AWAITED_NS : LAST_PASS_NS;

    if (!is_crb || !released_ns || clock_ns(CLOCK_MONOTONIC) - released_ns > unsafe_ns)
        return REAL(TPMLIB_VolatileAll_Store)(buffer, buflen);
    log_line("refused a save or migration in the middle of a command, whose reply tpm-crb would "
             "lose: try again");
    return TPM_FAIL;
}
