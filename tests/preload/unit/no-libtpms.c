/* In a unit test, no data lie in libtpms. */
#include "swtpm/intercept.h"

bool intercept_in_libtpms_file(const void *address)
{
    (void)address;
    return false;
}
