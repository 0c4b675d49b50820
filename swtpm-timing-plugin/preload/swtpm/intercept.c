#include "swtpm/intercept.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>

#include "swtpm/refuse.h"

static struct range {
    uintptr_t start;
    uintptr_t end;
} libtpms, initial_data;

static bool is_in(struct range range, const void *address)
{
    return (uintptr_t)address >= range.start && (uintptr_t)address < range.end;
}

void *intercept_next(const char *name)
{
    void *function = dlsym(RTLD_NEXT, name);

    if (!function)
        refuse("no loaded library defines %s", name);
    return function;
}

static int find_object(struct dl_phdr_info *object, size_t size, void *function)
{
    struct range range = {UINTPTR_MAX, 0};

    (void)size;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + segment->p_vaddr;

        if (segment->p_type != PT_LOAD)
            continue;
        if (segment->p_flags & PF_W) {
            initial_data = (struct range){start, start + segment->p_filesz};
            continue;
        }
        if (start < range.start)
            range.start = start;
        if (start + segment->p_memsz > range.end)
            range.end = start + segment->p_memsz;
    }
    libtpms = range;
    return intercept_in_libtpms(function);
}

bool intercept_find_libtpms(void)
{
    void *function = dlsym(RTLD_NEXT, "TPMLIB_Process");

    return function && dl_iterate_phdr(find_object, function);
}

bool intercept_in_libtpms(const void *address)
{
    return is_in(libtpms, address);
}

bool intercept_in_libtpms_file(const void *address)
{
    return is_in(libtpms, address) || is_in(initial_data, address);
}
