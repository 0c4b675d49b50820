#pragma once

/* Writes to swtpm's log, which libvirt keeps, or to standard error if swtpm has none. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);
