/* The plugin's own account of itself: one JSON object, rewritten after each command. */
#include "status.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "output.h"

#define STATUS_FORMAT 1

static int status_fd = -1;

void status_open(void)
{
    status_fd = output_open("SWTPM_TIMING_STATUS", O_TRUNC);
}

/* Every field has a fixed width, so that a reader who meets a write still finds whole JSON. */
void status_write(const struct table *table, const struct totals *totals)
{
    struct text text;

    if (status_fd < 0)
        return;
    text.size = 0;
    text_append(&text,
                "{\"format\":%d,\"pid\":%10ld,\"commands\":%20" PRIu64 ",\"charged_ms\":%24.3f,"
                "\"late\":%20" PRIu64 ",\"faulted\":%20" PRIu64 ",\"lost\":%20" PRIu64 ",%-*s}\n",
                STATUS_FORMAT, (long)getpid(), totals->commands, totals->charged_ms, totals->late,
                totals->faults, totals->lost, MAX_HEADER_BYTES, table->header);
    output_overwrite(status_fd, &text, 0);
}
