/*
 * A libFuzzer target for the code that reads what others wrote. The first byte
 * of an input says whether the rest is a guest's exchange, lines of compiled settings,
 * what the extensions' code reads, or a request under a persona.
 */
#include "fuzz.h"

#include "compiled.h"
#include "meter/meter.h"
#include "price/price.h"

/* Names go into a trace as they are, so nothing in them may need escaping. */
static void read_exchange(bool tpm2, const uint8_t *data, size_t size)
{
    size_t half = size / 2;
    uint8_t *request = malloc(half + 1);

    memcpy(request + 1, data, half);
    meter_begin(tpm2, (struct bytes){request + 1, half});
    meter_modular_power(1024);
    const struct work *work = meter_end((struct bytes){data + half, size - half});
    require(strspn(work->command, WORD_CHARACTERS) == strlen(work->command));
    require(strspn(work->variant, WORD_CHARACTERS) == strlen(work->variant));
    free(request);
}

static void read_settings(bool whole, const uint8_t *data, size_t size)
{
    char *lines = strndup((const char *)data, size);
    char *text = compiled_with(SAMPLED, lines);
    size_t bad_line = 0;
    struct pricer *pricer = pricer_new(whole ? lines : text, &bad_line);
    struct work work = {.command = "X", .variant = "a:b", .idle_ns = 1000000};

    for (int op = 0; op < OP_COUNT; op++)
        work.counts[op] = 1;
    for (int i = 0; pricer && i < 3; i++) {
        struct charge charge = pricer_charge(pricer, &work);

        require(charge.ns >= 0 && charge.assumed_ns >= 0 && charge.assumed_ns <= charge.ns);
    }
    pricer_free(pricer);
    free(text);
    free(lines);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    if (data[0] & 8)
        fuzz_persona((struct bytes){data + 1, size - 1});
    else if (data[0] & 4)
        fuzz_extension(data[0] & 1, data[0] & 2, (struct bytes){data + 1, size - 1});
    else if (data[0] & 2)
        read_settings(data[0] & 1, data + 1, size - 1);
    else
        read_exchange(data[0] & 1, data + 1, size - 1);
    return 0;
}
