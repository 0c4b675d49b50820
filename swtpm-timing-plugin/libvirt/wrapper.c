/*
 * Installed ahead of the stock swtpm on libvirtd's PATH. It becomes the stock swtpm, with the
 * plugin preloaded if this is the TPM of a VM that the hook has prepared. libvirt's probes and
 * swtpm_setup's runs have no control socket in the file system, so they are never timed.
 *
 * Every VM with a TPM starts through this program, under that VM's confinement. It is not a script,
 * so that no VM needs permission to run a shell. swtpm_timing/virt/layout.py names the same files.
 */
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#define LIBRARY "/usr/local/lib/swtpm-timing/libswtpm-timing.so"
#define RUN "/run/swtpm-timing"
#define TRACES "/var/log/swtpm-timing"
#define SESSION_RUN "/.cache/swtpm-timing/run"
#define SESSION_TRACES "/.local/state/swtpm-timing"

#define UUID_LENGTH 36
#define EXIT_CANNOT_RUN 127

/* By this text the installer tells the wrapper from a swtpm that someone else put in its place. */
__attribute__((used)) static const char marker[] = "\n# Installed by swtpm-timing";

/* A lab without root has no mounts of its own, so it names the tree that holds these files. */
static const char *root = "";

/* The result is never freed, since this process is about to be replaced. */
__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...)
{
    char *result = NULL;
    va_list arguments;

    va_start(arguments, format);
    if (vasprintf(&result, format, arguments) < 0)
        err(EXIT_FAILURE, "swtpm-timing's wrapper");
    va_end(arguments);
    return result;
}

/* Returns what follows the prefix, or NULL if the string does not start with it. */
static const char *after(const char *prefix, const char *string)
{
    return strncmp(string, prefix, strlen(prefix)) == 0 ? string + strlen(prefix) : NULL;
}

static bool has_file(const char *folder, const char *name)
{
    return access(text("%s/%s", folder, name), F_OK) == 0;
}

/* Returns the size of the file's content, or -1. The content is terminated. */
static ssize_t read_file(const char *path, char content[PATH_MAX])
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, content, PATH_MAX - 1);

    if (fd >= 0)
        close(fd);
    content[size < 0 ? 0 : size] = '\0';
    return size;
}

/* If the XML chooses where the TPM's state is, the hook has written that path to `source`. */
static const char *folder_by_source(const char *run, const char *state)
{
    glob_t found;
    char source[PATH_MAX];

    if (glob(text("%s/*/source", run), 0, NULL, &found) != 0)
        return NULL;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        if (read_file(found.gl_pathv[i], source) > 0 && strcmp(source, text("%s\n", state)) == 0) {
            *strrchr(found.gl_pathv[i], '/') = '\0';
            return found.gl_pathv[i];
        }
    }
    return NULL;
}

/* libvirt's own place for the state is .../swtpm/UUID/tpm2, or tpm1.2. */
static const char *folder_by_uuid(const char *run, const char *state)
{
    const char *end = strrchr(state, '/');

    if (!end || end - state <= UUID_LENGTH || !after("/tpm", end) || !strstr(state, "/libvirt/"))
        return NULL;
    return text("%s/%.*s", run, UUID_LENGTH, end - UUID_LENGTH);
}

static void preload(const char *folder, const char *traces)
{
    const char *pid_file = text("%s/pid", folder);
    int fd = open(pid_file, O_WRONLY | O_CLOEXEC);

    if (fd < 0 || dprintf(fd, "%ld\n", (long)getpid()) < 0)
        err(EXIT_FAILURE, "swtpm-timing's wrapper cannot write %s", pid_file);
    putenv(text("LD_PRELOAD=%s" LIBRARY, root));
    putenv(text("SWTPM_TIMING_RELOAD=1"));
    putenv(text("SWTPM_TIMING_TABLE=%s/table", folder));
    putenv(text("SWTPM_TIMING_STATUS=%s/status", folder));
    putenv(text("SWTPM_TIMING_RECENT=%s/recent", folder));
    putenv(text("SWTPM_TIMING_SAVING=%s/saving", folder));
    if (has_file(folder, "extensions"))
        putenv(text("SWTPM_TIMING_EXTENSIONS=%s/extensions", folder));
    if (has_file(folder, "crb"))
        putenv(text("SWTPM_TIMING_CRB=1"));
    if (has_file(folder, "traced"))
        putenv(text("SWTPM_TIMING_TRACE=%s%s.jsonl", traces, strrchr(folder, '/')));
}

/* Returns the folder of the VM that has this state, if the hook has left the file `name` in it. */
static const char *folder_with(const char *name, const char *run, const char *state)
{
    const char *folder = folder_by_uuid(run, state);

    if (!folder || !has_file(folder, name))
        folder = folder_by_source(run, state);
    return folder && has_file(folder, name) ? folder : NULL;
}

static void preload_if_timed(const char *socket, const char *state)
{
    bool system = *root || after("/run/libvirt/", socket) || after("/var/run/libvirt/", socket);
    const char *top = system ? root : getenv("HOME");

    if (!top)
        return;
    const char *folder = folder_with("table", text("%s%s", top, system ? RUN : SESSION_RUN), state);
    if (folder)
        preload(folder, text("%s%s", top, system ? TRACES : SESSION_TRACES));
}

/*
 * libvirt runs swtpm_setup on a new TPM, which the plugin then sets up as the chip comes. If the
 * XML has <active_pcr_banks>, it does so at every start, and stock swtpm would drop the extensions'
 * state.
 */
static void preload_for_setup(const char *state)
{
    const char *home = getenv("HOME");
    const char *folder = folder_with("table.setup", text("%s" RUN, root), state);

    if (!folder && home)
        folder = folder_with("table.setup", text("%s" SESSION_RUN, home), state);
    if (folder) {
        putenv(text("LD_PRELOAD=%s" LIBRARY, root));
        putenv(text("SWTPM_TIMING_TABLE=%s/table.setup", folder));
        if (has_file(folder, "steps")) {
            putenv(text("SWTPM_TIMING_SETUP=%s/steps", folder));
            putenv(text("SWTPM_TIMING_SETUP_LAST=1"));
        }
    }
}

/* Returns the path in the value of --tpmstate, or NULL. */
static const char *state_path(const char *value)
{
    static const char *const prefixes[] = {"dir=", "backend-uri=dir://", "backend-uri=file://"};

    for (size_t i = 0; i < sizeof prefixes / sizeof prefixes[0]; i++) {
        const char *path = after(prefixes[i], value);

        if (path)
            return text("%.*s", (int)strcspn(path, ","), path);
    }
    return NULL;
}

/*
 * libvirt starts a VM's swtpm in that VM's SELinux domain. swtpm's own policy moves whatever runs
 * swtpm from there into swtpm_t, which may not open the VM's state and drops LD_PRELOAD. Naming
 * the present context for the exec keeps swtpm where libvirt put it.
 */
static void keep_selinux_context(const char *swtpm)
{
    char context[PATH_MAX] = "";

    if (getxattr(swtpm, "security.selinux", context, sizeof context - 1) < 0 ||
        !strstr(context, ":swtpm_exec_t") || access("/sys/fs/selinux/enforce", F_OK) != 0)
        return;
    ssize_t size = read_file("/proc/self/attr/current", context);
    int fd = open("/proc/self/attr/exec", O_WRONLY | O_CLOEXEC);
    if (size <= 0 || fd < 0 || write(fd, context, (size_t)size) != size)
        warn("swtpm-timing's wrapper cannot keep its SELinux context");
}

static char *find_stock_swtpm(void)
{
    static const char *const folders[] = {"/usr/sbin", "/usr/bin", "/sbin", "/bin"};

    for (size_t i = 0; i < sizeof folders / sizeof folders[0]; i++) {
        if (has_file(text("%s%s", root, folders[i]), "swtpm"))
            return text("%s%s/swtpm", root, folders[i]);
    }
    errx(EXIT_CANNOT_RUN, "this is swtpm-timing's wrapper, and the stock swtpm is not installed");
}

int main(int argc, char **argv)
{
    const char *socket = NULL;
    const char *state = NULL;
    const char *lab = getenv("SWTPM_TIMING_ROOT");

    if (lab)
        root = lab;
    for (int i = 1; i + 1 < argc; i++) {
        const char *value = argv[i + 1];

        if (strcmp(argv[i], "--ctrl") == 0)
            socket = after("type=unixio,path=", value);
        if (strcmp(argv[i], "--tpmstate") == 0)
            state = state_path(value);
    }
    argv[0] = find_stock_swtpm();
    if (socket && state) {
        preload_if_timed(socket, state);
        keep_selinux_context(argv[0]);
    } else if (state) {
        preload_for_setup(state);
    }
    execv(argv[0], argv);
    err(EXIT_CANNOT_RUN, "swtpm-timing's wrapper cannot run %s", argv[0]);
}
