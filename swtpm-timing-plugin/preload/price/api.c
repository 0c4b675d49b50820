/* The pricer as a library of its own, for swtpm_timing/pricing. It intercepts nothing. */
#include "common/export.h"
#include "meter/commands.h"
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
