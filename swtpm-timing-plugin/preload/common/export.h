#pragma once

/* Everything else is hidden, so that the library cannot clash with what swtpm has loaded. */
#define EXPORT __attribute__((visibility("default")))
