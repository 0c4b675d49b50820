/*
 * `swtpm-timing exec` puts a copy of this first on PATH, as FOLDER/bin/swtpm. It becomes the stock
 * swtpm, with the plugin preloaded if it is to serve as a TPM. It needs no environment, since
 * swtpm_timing/launch/shim.py has left all that it needs in FOLDER:
 *   stock     a link to the stock swtpm
 *   1.2, 2.0  the variables for a TPM of that version, each ended by a NUL
 *   traces    a link to the folder for the traces
 *   started   gets a line for each TPM: its trace's name, or its version if it is not timed.
 *             A timed swtpm holds a lock on this file for as long as it runs.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_CANNOT_RUN 127
#define NAME "swtpm-timing exec"

/* By this text our own code finds its way past the shim, to the stock swtpm. */
__attribute__((used)) static const char marker[] = "\n# Installed by swtpm-timing";

/* The result is never freed, since this process is about to be replaced. */
static char *joined(const char *first, const char *separator, const char *second)
{
    char *result = NULL;

    if (asprintf(&result, "%s%s%s", first, separator, second) < 0)
        err(EXIT_FAILURE, NAME);
    return result;
}

static char *target_of(const char *link)
{
    char target[PATH_MAX] = "";

    if (readlink(link, target, sizeof target - 1) < 0)
        err(EXIT_CANNOT_RUN, NAME " has ended: %s", link);
    return joined(target, "", "");
}

static bool has(char **arguments, const char *prefix)
{
    while (*arguments && strncmp(*arguments, prefix, strlen(prefix)) != 0)
        arguments++;
    return *arguments;
}

/* swtpm_setup forks twice, so it cannot be told by its process. No other launcher has all these. */
static bool is_for_swtpm_setup(char **arguments)
{
    return has(arguments, "not-need-init,startup-clear") && has(arguments, "--pid") &&
           has(arguments, "type=tcp,fd=") && has(arguments, "type=unixio,clientfd=");
}

static bool serves(char **arguments)
{
    return *arguments && **arguments != '-' && !has(arguments, "--print-") &&
           !has(arguments, "--help") && !has(arguments, "-h") && !is_for_swtpm_setup(arguments);
}

/* Returns false if the settings are not for this version of TPM. */
static bool set_variables(const char *path)
{
    FILE *file = fopen(path, "re");
    char *entry = NULL;
    size_t capacity = 0;

    if (!file)
        return false;
    while (getdelim(&entry, &capacity, '\0', file) > 0) {
        char *value = entry;
        const char *name = strsep(&value, "=");
        const char *old = strncmp(name, "LD_", 3) == 0 ? getenv(name) : NULL;

        if (!value || setenv(name, old && *old ? joined(old, ":", value) : value, 1) != 0)
            errx(EXIT_FAILURE, NAME ": %s is damaged", path);
    }
    free(entry);
    (void)fclose(file);
    return true;
}

/* Takes the first free name, so that no earlier trace is lost. */
static char *new_trace(const char *traces)
{
    static char name[sizeof "tpm-4294967295.jsonl"];

    for (unsigned number = 1;; number++) {
        (void)snprintf(name, sizeof name, "tpm-%04u.jsonl", number);
        char *path = joined(traces, "/", name);

        if (open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) >= 0) {
            setenv("SWTPM_TIMING_TRACE", path, 1);
            return name;
        }
        if (errno != EEXIST)
            err(EXIT_FAILURE, NAME " cannot write %s", path);
        free(path);
    }
}

static void preload(const char *folder, char **arguments)
{
    const char *version = has(arguments, "--tpm2") ? "2.0" : "1.2";
    const char *outcome = version;

    if (set_variables(joined(folder, "/", version))) {
        /* The extensions' process starts before swtpm changes its account, and would keep root. */
        if (getenv("SWTPM_TIMING_EXTENSIONS") && geteuid() == 0 &&
            (has(arguments, "--ru") || has(arguments, "-r")))
            errx(EXIT_FAILURE, NAME ": extensions cannot go with --runas; use `swtpm-timing run`");
        outcome = new_trace(target_of(joined(folder, "/", "traces")));
    }
    int started = open(joined(folder, "/", "started"), O_RDWR | O_APPEND);
    if (outcome != version)
        (void)fcntl(started, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
    if (started < 0 || dprintf(started, "%s\n", outcome) < 0)
        err(EXIT_FAILURE, NAME " cannot write in %s", folder);
}

int main(int argc, char **argv)
{
    char *folder = target_of("/proc/self/exe");

    *strrchr(folder, '/') = '\0';
    *strrchr(folder, '/') = '\0';
    char *stock = target_of(joined(folder, "/", "stock"));
    if (argc > 0 && serves(argv + 1))
        preload(folder, argv + 1);
    execv(stock, argv);
    err(EXIT_CANNOT_RUN, NAME " cannot run %s", stock);
}
