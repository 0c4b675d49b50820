#include "swtpm/bus.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "swtpm/wait.h"

static bool emulates(pid_t pid)
{
    char line[256];
    bool is_qemu = false;
    bool has_kvm = false;

    (void)snprintf(line, sizeof line, "/proc/%ld/maps", (long)pid);
    FILE *maps = fopen(line, "re");
    if (!maps)
        return false;
    while (fgets(line, sizeof line, maps)) {
        is_qemu |= strstr(line, "/qemu-system-") != NULL;
        has_kvm |= strstr(line, "kvm-vcpu") != NULL;
    }
    (void)fclose(maps);
    return is_qemu && !has_kvm;
}

int64_t bus_of_client_ns(void)
{
    static int64_t ns = -1;
    struct ucred client;
    socklen_t size = sizeof client;

    if (ns < 0 && wait_client_fd() >= 0) {
        const char *under_tcg = getenv("SWTPM_TIMING_TCG_BUS_NS");

        ns = 0;
        if (under_tcg &&
            getsockopt(wait_client_fd(), SOL_SOCKET, SO_PEERCRED, &client, &size) == 0 &&
            emulates(client.pid))
            ns = strtoll(under_tcg, NULL, 10);
    }
    return ns < 0 ? 0 : ns;
}
