/* The table's file. Once a TPM runs, a file that is gone or damaged changes nothing. */
#include "settings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "refuse.h"

static const char *table_path;
static struct stat last_seen;

/* Leaves `bad_line` at 0, and errno set, if the file cannot be read. */
static struct pricer *read_table(size_t *bad_line)
{
    int fd = open(table_path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct pricer *pricer = NULL;

    *bad_line = 0;
    if (fd < 0)
        return NULL;
    char *text = calloc(1, TABLE_MAX_BYTES + 1);
    if (text && fstat(fd, &last_seen) == 0 && read(fd, text, TABLE_MAX_BYTES) >= 0)
        pricer = pricer_new(text, bad_line);
    free(text);
    close(fd);
    return pricer;
}

struct pricer *settings_load(const char *path)
{
    size_t bad_line = 0;

    table_path = path;
    struct pricer *pricer = read_table(&bad_line);
    if (!pricer && !bad_line)
        refuse("cannot read %s: %s", path, strerror(errno));
    if (!pricer)
        refuse("%s, line %zu: the table is damaged, or another version of swtpm-timing wrote it",
               path, bad_line);
    return pricer;
}

static bool has_changed(void)
{
    struct stat now;

    return stat(table_path, &now) == 0 &&
           (now.st_ino != last_seen.st_ino || now.st_size != last_seen.st_size ||
            now.st_mtim.tv_sec != last_seen.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != last_seen.st_mtim.tv_nsec);
}

struct pricer *settings_reload(enum tpm_version tpm_version)
{
    size_t bad_line = 0;
    struct pricer *pricer = has_changed() ? read_table(&bad_line) : NULL;

    if (!pricer || settings_fit(pricer, tpm_version))
        return pricer;
    pricer_free(pricer);
    return NULL;
}

bool settings_fit(const struct pricer *pricer, enum tpm_version tpm_version)
{
    enum tpm_version wanted = pricer_table(pricer)->tpm_version;

    return wanted == TPM_EITHER || wanted == tpm_version;
}
