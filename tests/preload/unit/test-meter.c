#include <stdlib.h>
#include <string.h>

#include "meter/meter.h"
#include "unit.h"

#define BYTES(text) ((struct bytes){(const uint8_t *)(text), sizeof(text) - 1})
#define SUCCESS BYTES("\x80\x01\0\0\0\x0a\0\0\0\0")

static const uint8_t zeros[4096];

/* TPM2_CreatePrimary of an AES-128 key in the owner's hierarchy, with a password session. */
static const char create_primary[] = "\x80\x02\0\0\0\x35\0\0\x01\x31\x40\0\0\x01"
                                     "\0\0\0\x09\x40\0\0\x09\0\0\0\0\0"
                                     "\0\x04\0\0\0\0"
                                     "\0\x12\0\x25\0\x0b\0\x06\0\x72\0\0\0\x06\0\x80\0\x43\0\0";

static void hash(enum hash algorithm, size_t size)
{
    meter_hash_update(algorithm, zeros, 0, (struct bytes){zeros, size});
    meter_hash_final(algorithm, zeros, size);
}

static void padding_takes_a_block_of_its_own_when_it_does_not_fit(void **state)
{
    static const unsigned cases[][3] = {
        {HASH_SHA1, 0, 1},     {HASH_SHA1, 55, 1},    {HASH_SHA1, 56, 2},    {HASH_SHA256, 64, 2},
        {HASH_SHA256, 120, 3}, {HASH_SHA512, 111, 1}, {HASH_SHA384, 112, 2},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        meter_begin(true, BYTES(""));
        hash(cases[i][0], cases[i][1]);
        assert_int_equal(meter_end(SUCCESS)->counts[OP_HASH(cases[i][0])], cases[i][2]);
    }
}

static void the_digests_of_state_files_are_left_out(void **state)
{
    (void)state;
    meter_begin(false, BYTES(""));
    hash(HASH_SHA1, 20);
    hash(HASH_SHA1, 2000);
    meter_state_stored(2020);
    meter_state_loaded(3020);
    hash(HASH_SHA1, 3000);
    struct work *work = meter_end(SUCCESS);
    assert_int_equal(work->counts[OP_HASH(HASH_SHA1)], 1);
    assert_int_equal(work->counts[OP_NV_WRITE], 1);
}

static void a_primary_key_is_one_op_however_many_candidates_it_takes(void **state)
{
    (void)state;
    meter_begin(true, BYTES(create_primary));
    for (int i = 0; i < 40; i++)
        meter_modular_power(1024);
    assert_int_equal(meter_end(SUCCESS)->counts[OP_RSA(RSA_DERIVE, RSA_2048)], 1);
}

static void a_sum_of_products_is_one_op_even_if_asked_for_in_parts(void **state)
{
    (void)state;
    meter_begin(true, BYTES(""));
    meter_product(CURVE_SM2, true);
    meter_product(CURVE_SM2, false);
    meter_product(CURVE_SM2, false);
    struct work *work = meter_end(SUCCESS);
    assert_int_equal(work->counts[OP_ECC(ECC_VERIFY, CURVE_SM2)], 1);
    assert_int_equal(work->counts[OP_ECC(ECC_MULTIPLY, CURVE_SM2)], 1);
}

static void a_request_may_end_anywhere(void **state)
{
    (void)state;
    for (size_t size = 1; size < sizeof create_primary; size++) {
        uint8_t *exact = malloc(size); /* so that the sanitizer sees a read past its end */

        memcpy(exact, create_primary, size);
        meter_begin(true, (struct bytes){exact, size});
        struct work *work = meter_end(SUCCESS);
        assert_string_equal(work->command, size < 10 ? "TPM2_0x00000000" : "TPM2_CreatePrimary");
        assert_string_equal(work->variant, size == sizeof create_primary - 1 ? "aes128" : "");
        free(exact);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(padding_takes_a_block_of_its_own_when_it_does_not_fit),
        cmocka_unit_test(the_digests_of_state_files_are_left_out),
        cmocka_unit_test(a_primary_key_is_one_op_however_many_candidates_it_takes),
        cmocka_unit_test(a_sum_of_products_is_one_op_even_if_asked_for_in_parts),
        cmocka_unit_test(a_request_may_end_anywhere),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
