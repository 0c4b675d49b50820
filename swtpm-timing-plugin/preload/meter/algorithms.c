#include "meter/algorithms.h"

#include <stdbool.h>

#include "meter/work.h"

#define ID_COUNT 0x45

static const struct {
    const char *name;
    bool in_variant;
    uint8_t digest_size;
} algorithms[ID_COUNT] = {
    [0x01] = {"rsa", false, 0},
    [0x03] = {"tdes", true, 0},
    [0x04] = {"sha1", true, 20},
    [0x05] = {"hmac", true, 0},
    [0x06] = {"aes", true, 0},
    [0x07] = {"mgf1", false, 0},
    [0x08] = {"keyedhash", false, 0},
    [0x0a] = {"xor", false, 0},
    [0x0b] = {"sha256", true, 32},
    [0x0c] = {"sha384", true, 48},
    [0x0d] = {"sha512", true, 64},
    [0x10] = {"null", false, 0},
    [0x12] = {"sm3_256", false, 32},
    [0x13] = {"sm4", true, 0},
    [0x14] = {"rsassa", true, 0},
    [0x15] = {"rsaes", false, 0},
    [0x16] = {"rsapss", true, 0},
    [0x17] = {"oaep", false, 0},
    [0x18] = {"ecdsa", true, 0},
    [0x19] = {"ecdh", false, 0},
    [0x1a] = {"ecdaa", true, 0},
    [0x1b] = {"sm2", true, 0},
    [0x1c] = {"ecschnorr", true, 0},
    [0x1d] = {"ecmqv", false, 0},
    [0x20] = {"kdf1_sp800_56a", false, 0},
    [0x21] = {"kdf2", false, 0},
    [0x22] = {"kdf1_sp800_108", false, 0},
    [0x23] = {"ecc", false, 0},
    [0x25] = {"symcipher", false, 0},
    [0x26] = {"camellia", true, 0},
    [0x27] = {"sha3_256", false, 32},
    [0x28] = {"sha3_384", false, 48},
    [0x29] = {"sha3_512", false, 64},
    [0x3f] = {"cmac", false, 0},
    [0x40] = {"ctr", false, 0},
    [0x41] = {"ofb", false, 0},
    [0x42] = {"cbc", false, 0},
    [0x43] = {"cfb", false, 0},
    [0x44] = {"ecb", false, 0},
};

const char *algorithm_name(uint32_t id)
{
    return id < ID_COUNT ? algorithms[id].name : NULL;
}

const char *algorithm_in_variant(uint32_t id)
{
    return id < ID_COUNT && algorithms[id].in_variant ? algorithms[id].name : NULL;
}

size_t digest_size(uint32_t id)
{
    return id < ID_COUNT ? algorithms[id].digest_size : 0;
}

const char *curve_name(uint32_t id)
{
    static const uint8_t ids[] = {
        [CURVE_P192] = 0x01, [CURVE_P224] = 0x02,  [CURVE_P256] = 0x03,  [CURVE_P384] = 0x04,
        [CURVE_P521] = 0x05, [CURVE_BN256] = 0x10, [CURVE_BN638] = 0x11, [CURVE_SM2] = 0x20,
    };

    for (size_t curve = 0; curve < sizeof ids; curve++) {
        if (ids[curve] == id)
            return curve_names[curve];
    }
    return NULL;
}
