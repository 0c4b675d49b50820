/* The plugin's running totals: one JSON object, rewritten after each command. */
#include "record/status.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "extension/runner.h"
#include "record/output.h"
#include "record/trace.h"

#define STATUS_FORMAT 1

static int status_fd = -1;

void status_open(void)
{
    status_fd = output_open("SWTPM_TIMING_STATUS", O_TRUNC);
}

/* Every field has a fixed width, so that a reader who meets a write still finds whole JSON. */
void status_write(const struct settings *settings, const struct totals *totals)
{
    struct text text;

    if (status_fd < 0)
        return;
    const char *ended = trace_end_cause();
    text.size = 0;
    text_append(&text, "{\"format\":%d,\"revision\":%d,\"pid\":%10ld,\"runner_pid\":%10ld,",
                STATUS_FORMAT, SETTINGS_REVISION, (long)getpid(), (long)runner_pid());
    text_append(&text, ended ? "\"trace_ended\":\"%5s\"," : "\"trace_ended\":%7s,",
                ended ? ended : "null");
    text_append(&text,
                "\"commands\":%20" PRIu64 ",\"charged_ms\":%24.3f,\"late\":%20" PRIu64
                ",\"faulted\":%20" PRIu64 ",\"lost\":%20" PRIu64 ",%-*s}\n",
                totals->commands, totals->charged_ms, totals->late, totals->faults, totals->lost,
                MAX_HEADER_BYTES, settings->header);
    output_overwrite(status_fd, &text, 0);
}
