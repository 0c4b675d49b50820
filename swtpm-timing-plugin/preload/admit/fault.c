/* Makes a TPM misbehave on purpose. docs/faults.md is the manual. */
#include "admit/fault.h"

#include <stdlib.h>
#include <string.h>

#include "common/draw.h"
#include "swtpm/exchange.h"
#include "swtpm/log.h"

static bool strikes(const struct settings *settings, struct fault_counts *counts, size_t index,
                    int64_t now_ns)
{
    const struct fault *fault = &settings->faults[index];
    const char position[] = {(char)('a' + index), '\0'};
    uint64_t count = ++counts->seen[index];
    uint64_t first = fault->nth ? fault->nth : 1;

    if (count == first)
        counts->began_ns[index] = now_ns;
    bool is_due = fault->for_ns ? count >= first && now_ns - counts->began_ns[index] < fault->for_ns
                                : fault->nth == 0 || fault->nth == count;
    return is_due && draw_uniform(draw_sequence(settings->seed, "fault", position), count) <
                         fault->probability;
}

struct injection fault_inject(const struct settings *settings, struct fault_counts *counts,
                              bool tpm2, struct bytes request, int64_t now_ns)
{
    struct injection injection = {0, counts->until_reset, 0};
    char command[NAME_SIZE];

    if (settings->fault_count)
        wire_command_name(tpm2, request, command);
    for (size_t i = 0; i < settings->fault_count; i++) {
        const struct fault *fault = &settings->faults[i];

        if (strcmp(fault->command, "*") != 0 && strcmp(fault->command, command) != 0)
            continue;
        if (!strikes(settings, counts, i, now_ns))
            continue;
        injection.pcrs |= fault->pcrs;
        injection.stall_ns += fault->stall_ns;
        if (!injection.answer && fault->answer.codes[tpm2])
            injection.answer = &fault->answer;
        if (!counts->until_reset && fault->until_reset)
            counts->until_reset = &fault->answer;
    }
    return injection;
}

static void extend(uint32_t pcr, bool tpm2)
{
    /* TPM_Extend with zeros; TPM2_PCR_Event, which reaches every bank, with an empty password. */
    uint8_t tpm12_extend[34] = {0x00, 0xc1, 0, 0, 0, 34, 0, 0, 0x00, 0x14};
    uint8_t tpm2_event[30] = {0x80, 0x02, 0, 0,    0, 30, 0, 0, 0x01, 0x3c, 0, 0, 0, 0, 0,
                              0,    0,    9, 0x40, 0, 0,  9, 0, 0,    0,    0, 0, 0, 1, 0};
    uint8_t *command = tpm2 ? tpm2_event : tpm12_extend;
    unsigned char *response = NULL;
    uint32_t size = 0;
    uint32_t capacity = 0;
    struct exchange own = {{command, command[CODE_OFFSET - 1]}, &response, &size, &capacity, 0, 0};

    put_number(command + HEADER_SIZE, 4, pcr);
    if (exchange_run_in_libtpms(&own) || wire_code(exchange_response(&own)))
        log_line("a fault could not extend PCR %u", (unsigned)pcr);
    free(response);
}

void fault_extend(uint32_t pcrs, bool tpm2)
{
    for (uint32_t pcr = 0; pcrs; pcr++, pcrs >>= 1) {
        if (pcrs & 1)
            extend(pcr, tpm2);
    }
}

const char *fault_name(struct injection injection)
{
    if (injection.answer)
        return injection.answer->name;
    return injection.pcrs ? "extend_pcr" : injection.stall_ns ? "stall" : NULL;
}
