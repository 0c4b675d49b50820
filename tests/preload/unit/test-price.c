#include "compiled.h"
#include "price/price.h"
#include "unit.h"

#define MS INT64_C(1000000)
#define SIGN_COSTS                                                                                 \
    "cost command derived 10 0 1 0 0\n"                                                            \
    "cost rsa_sign_2048 measured 300 0 1 0 0\n"                                                    \
    "cost rsa_sign_1024 assumed 40 0 1 0 0\n"
#define UNIFORM " 2 0 0 1 2\n"

static struct pricer *pricer_with(const char *options, const char *lines)
{
    char *text = compiled_with(options, lines);
    size_t bad_line = 0;
    struct pricer *pricer = pricer_new(text, &bad_line);

    free(text);
    return pricer;
}

static struct charge charge_for(struct pricer *pricer, struct work work, int op)
{
    work.counts[OP_COMMAND] = 1;
    work.counts[op] = 1;
    return pricer_charge(pricer, &work);
}

static void the_longest_variant_that_fits_corrects_a_success(void **state)
{
    struct pricer *pricer =
        pricer_with(SAMPLED, SIGN_COSTS "rule Sign - measured 1 0 0 0 310 0\n"
                                        "rule Sign rsa2048:pss measured 3 0 0 0 310 0\n"
                                        "rule Sign rsa2048 measured 2 0 0 0 310 0\n"
                                        "rule Sign rsa20 measured 9 0 0 0 310 0\n");
    static const struct {
        struct work work;
        int64_t ms;
        enum basis basis;
    } cases[] = {
        {{.command = "Sign", .variant = "rsa2048:pss"}, 313, BASIS_MEASURED},
        {{.command = "Sign", .variant = "rsa2048:ssa"}, 312, BASIS_DERIVED},
        {{.command = "Sign", .variant = "rsa2049"}, 311, BASIS_DERIVED},
        {{.command = "Sign", .variant = "rsa2048:pss", .rc = 1}, 310, BASIS_DERIVED},
        {{.command = "Quote", .variant = "rsa2048:pss"}, 310, BASIS_DERIVED},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        struct charge charge = charge_for(pricer, cases[i].work, OP_RSA(RSA_SIGN, RSA_2048));

        assert_int_equal(charge.ns, cases[i].ms * MS);
        assert_int_equal(charge.basis, cases[i].basis);
    }
    pricer_free(pricer);
}

static void other_work_than_was_measured_is_not_called_measured(void **state)
{
    struct pricer *pricer = pricer_with(SAMPLED, SIGN_COSTS "rule Sign - measured 1 0 0 0 310 0\n");
    struct charge charge =
        charge_for(pricer, (struct work){.command = "Sign"}, OP_RSA(RSA_SIGN, RSA_1024));

    (void)state;
    assert_int_equal(charge.basis, BASIS_ASSUMED);
    assert_int_equal(charge.assumed_ns, 40 * MS);
    pricer_free(pricer);
}

static void a_correction_never_makes_a_charge_negative(void **state)
{
    struct pricer *pricer = pricer_with(SAMPLED, SIGN_COSTS "rule X - measured -99 0 0 0 310 0\n");

    (void)state;
    assert_int_equal(charge_for(pricer, (struct work){.command = "X"}, OP_COMMAND).ns, 0);
    pricer_free(pricer);
}

static void idle_time_refills_a_pool_up_to_its_size(void **state)
{
    struct pricer *pricer =
        pricer_with("either 0 1 delay mean 0", "cost rsa_keygen_2048 assumed 1000 0 2 4" UNIFORM);
    static const int64_t idle_and_charged_ms[][2] = {
        {0, 0}, {0, 0}, {0, 1000}, {400, 600}, {60000, 0}, {0, 0}, {0, 1000},
    };

    (void)state;
    for (size_t i = 0; i < sizeof idle_and_charged_ms / sizeof idle_and_charged_ms[0]; i++) {
        struct work work = {.idle_ns = idle_and_charged_ms[i][0] * MS};

        assert_int_equal(charge_for(pricer, work, OP_RSA(RSA_KEYGEN, RSA_2048)).ns,
                         idle_and_charged_ms[i][1] * MS);
    }
    pricer_free(pricer);
}

static void a_template_always_costs_the_same(void **state)
{
    struct pricer *pricer = pricer_with(SAMPLED, "cost rsa_derive_2048 assumed 1000 0 2 0" UNIFORM);
    int op = OP_RSA(RSA_DERIVE, RSA_2048);
    int64_t first = charge_for(pricer, (struct work){.template_id = 1}, op).ns;

    (void)state;
    assert_int_not_equal(charge_for(pricer, (struct work){.template_id = 3}, op).ns, first);
    assert_int_equal(charge_for(pricer, (struct work){.template_id = 1}, op).ns, first);
    pricer_free(pricer);
}

static void a_damaged_line_is_refused(void **state)
{
    static const char *const lines[] = {
        "cost command derived nan 0 1 0 0\n",
        "cost command derived -1 0 1 0 0\n",
        "cost command derived 1 0 0 0 0\n",
        "cost command derived 1 0 1 0\n",
        "cost command derived 1 0 1 0 0 0\n",
        "cost command guessed 1 0 1 0 0\n",
        "cost command derived 1 0 1 0 1 0 1\n",
        "cost command derived 1 0 1 0 2 0 1 0.5 2\n",
        "cost command derived 1 0 1 0 2 0 2 1 1\n",
        "cost nothing derived 1 0 1 0 0\n",
        "price command\n",
    };

    (void)state;
    for (size_t i = 0; i < sizeof lines / sizeof lines[0]; i++)
        assert_null(pricer_with(SAMPLED, lines[i]));
}

static void settings_that_are_cut_short_are_refused(void **state)
{
    char *text = compiled_with(SAMPLED, "");
    size_t bad_line = 0;

    (void)state;
    for (size_t size = strlen(text) - 1; size-- > 0;) {
        text[size] = '\0';
        assert_null(pricer_new(text, &bad_line));
    }
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_variant_that_fits_corrects_a_success),
        cmocka_unit_test(other_work_than_was_measured_is_not_called_measured),
        cmocka_unit_test(a_correction_never_makes_a_charge_negative),
        cmocka_unit_test(idle_time_refills_a_pool_up_to_its_size),
        cmocka_unit_test(a_template_always_costs_the_same),
        cmocka_unit_test(a_damaged_line_is_refused),
        cmocka_unit_test(settings_that_are_cut_short_are_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
