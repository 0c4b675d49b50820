#include "admit/reload.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "swtpm/refuse.h"

static const char *path;
static bool reloads;
static struct stat last_seen;

/* Leaves `bad_line` at 0, and errno set, if the file cannot be read. */
static struct pricer *read_settings(size_t *bad_line)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct pricer *pricer = NULL;

    *bad_line = 0;
    if (fd < 0)
        return NULL;
    char *text = calloc(1, SETTINGS_MAX_BYTES + 1);
    if (text && fstat(fd, &last_seen) == 0 && read(fd, text, SETTINGS_MAX_BYTES) >= 0)
        pricer = pricer_new(text, bad_line);
    free(text);
    close(fd);
    return pricer;
}

struct pricer *reload_first(void)
{
    size_t bad_line = 0;

    path = getenv("SWTPM_TIMING_TABLE");
    reloads = getenv("SWTPM_TIMING_RELOAD");
    if (!path)
        refuse("the plugin is preloaded, but SWTPM_TIMING_TABLE names no compiled settings");
    struct pricer *pricer = read_settings(&bad_line);
    if (!pricer && !bad_line)
        refuse("cannot read %s: %s", path, strerror(errno));
    if (!pricer)
        refuse(
            "%s, line %zu: the settings are damaged, or another version of swtpm-timing wrote them",
            path, bad_line);
    return pricer;
}

static bool has_changed(void)
{
    struct stat now;

    return stat(path, &now) == 0 &&
           (now.st_ino != last_seen.st_ino || now.st_size != last_seen.st_size ||
            now.st_mtim.tv_sec != last_seen.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != last_seen.st_mtim.tv_nsec);
}

struct pricer *reload_if_changed(enum tpm_version tpm_version)
{
    size_t bad_line = 0;
    struct pricer *pricer = reloads && has_changed() ? read_settings(&bad_line) : NULL;

    if (!pricer || settings_fit(pricer_settings(pricer), tpm_version))
        return pricer;
    pricer_free(pricer);
    return NULL;
}
