/* The pricer as a library of its own, for swtpm_timing/pricing.py. It intercepts nothing. */
#include <stdlib.h>

#include "common/export.h"
#include "meter/commands.h"
#include "persona/needs.h"
#include "price/price.h"

EXPORT const char *swtpm_timing_op_name(size_t index)
{
    return index < OP_COUNT ? op_names[index] : NULL;
}

EXPORT const char *swtpm_timing_command_name(size_t index)
{
    return command_name_at(index);
}

EXPORT void swtpm_timing_name_of_code(bool tpm2, uint32_t code, char name[NAME_SIZE])
{
    command_name(tpm2, code, name);
}

EXPORT void swtpm_timing_ability_name(enum kind kind, uint32_t id, char name[NAME_SIZE])
{
    ability_name(kind, id, name);
}

EXPORT void swtpm_timing_needs_read(const uint8_t *request, size_t size, struct needs *needs)
{
    needs_read((struct bytes){request, size}, needs);
}

EXPORT struct pricer *swtpm_timing_pricer_new(const char *compiled, size_t *bad_line)
{
    return pricer_new(compiled, bad_line);
}

EXPORT void swtpm_timing_pricer_free(struct pricer *pricer)
{
    pricer_free(pricer);
}

EXPORT struct charge swtpm_timing_pricer_charge(struct pricer *pricer, const struct work *work)
{
    return pricer_charge(pricer, work);
}

/* Prices `count` commands, of which the `i`th did `works[order[i]]`. False for want of memory. */
EXPORT bool swtpm_timing_pricer_charge_all(struct pricer *pricer, const struct work *works,
                                           size_t work_count, const uint32_t *order,
                                           const int64_t *idle_ns, size_t count,
                                           struct charge *charges)
{
    struct plan *plans = calloc(work_count, sizeof *plans);

    if (!plans)
        return false;
    for (size_t i = 0; i < work_count; i++)
        pricer_plan(pricer, &works[i], &plans[i]);
    for (size_t i = 0; i < count; i++)
        charges[i] = pricer_charge_planned(pricer, &plans[order[i]], idle_ns[i]);
    free(plans);
    return true;
}
