/* Makes a TPM misbehave on purpose. docs/faults.md is the manual. */
#include "admit/fault.h"

#include <string.h>

#include "common/draw.h"

static bool strikes(const struct settings *settings, size_t index, uint64_t count)
{
    const struct fault *fault = &settings->faults[index];
    const char position[] = {(char)('a' + index), '\0'};

    return (fault->nth == 0 || fault->nth == count) &&
           draw_uniform(settings->seed, "fault", position, count) < fault->probability;
}

struct injection fault_inject(const struct settings *settings, struct fault_counts *counts,
                              bool tpm2, struct bytes request)
{
    struct injection injection = {0, ANSWER_NONE};
    char command[NAME_SIZE];

    if (settings->fault_count)
        wire_command_name(tpm2, request, command);
    for (size_t i = 0; i < settings->fault_count; i++) {
        const struct fault *fault = &settings->faults[i];

        if (strcmp(fault->command, "*") != 0 && strcmp(fault->command, command) != 0)
            continue;
        if (!strikes(settings, i, ++counts->seen[i]))
            continue;
        injection.stall_ns += fault->stall_ns;
        if (injection.answer == ANSWER_NONE)
            injection.answer = fault->answer;
    }
    return injection;
}

struct bytes fault_response(enum answer answer, bool tpm2)
{
    /* TPM 1.2 has only TPM_RETRY and TPM_DOING_SELFTEST. */
    static const uint16_t codes[ANSWER_COUNT][2] = {
        [ANSWER_RETRY] = {0x800, 0x922},
        [ANSWER_TESTING] = {0x802, 0x90a},
        [ANSWER_YIELDED] = {0x800, 0x908},
        [ANSWER_NV_RATE] = {0x800, 0x920},
    };

    if (answer == ANSWER_NONE)
        return (struct bytes){NULL, 0};
    return wire_error(tpm2, codes[answer][0], codes[answer][1]);
}
