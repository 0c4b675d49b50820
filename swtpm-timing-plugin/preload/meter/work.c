#include "meter/work.h"

#include <string.h>

#define EACH_RSA_SIZE(prefix)                                                                      \
    prefix "512", prefix "768", prefix "1024", prefix "2048", prefix "3072", prefix "4096"

#define EACH_CURVE(prefix)                                                                         \
    prefix "p192", prefix "p224", prefix "p256", prefix "p384", prefix "p521", prefix "bn256",     \
        prefix "bn638", prefix "sm2", prefix "ed25519"

const char *const hash_names[HASH_COUNT] = {"sha1", "sha256", "sha384", "sha512"};
const char *const rsa_key_names[RSA_SIZE_COUNT] = {EACH_RSA_SIZE("rsa")};
const char *const curve_names[CURVE_COUNT] = {EACH_CURVE("")};

const char *const op_names[OP_COUNT] = {
    "command",
    "in_byte",
    "out_byte",
    "nv_write",
    "cipher_block",
    "hmac",
    "sha1_block",
    "sha256_block",
    "sha384_block",
    "sha512_block",
    EACH_RSA_SIZE("rsa_sign_"),
    EACH_RSA_SIZE("rsa_verify_"),
    EACH_RSA_SIZE("rsa_encrypt_"),
    EACH_RSA_SIZE("rsa_decrypt_"),
    EACH_RSA_SIZE("rsa_keygen_"),
    EACH_RSA_SIZE("rsa_derive_"),
    EACH_CURVE("ecc_sign_"),
    EACH_CURVE("ecc_verify_"),
    EACH_CURVE("ecc_multiply_"),
    EACH_CURVE("ecc_keygen_"),
    "mldsa_keygen_44",
    "mldsa_sign_44",
    "mldsa_verify_44",
};

int work_op_bound(const struct work *work)
{
    static const uint32_t none[OP_COUNT - OP_FIRST_RSA];

    return memcmp(&work->counts[OP_FIRST_RSA], none, sizeof none) == 0 ? OP_FIRST_RSA : OP_COUNT;
}

int op_by_name(const char *name)
{
    for (int op = 0; op < OP_COUNT; op++) {
        if (strcmp(op_names[op], name) == 0)
            return op;
    }
    return -1;
}

enum rsa_size rsa_size_of(uint32_t bits)
{
    static const uint32_t limits[RSA_SIZE_COUNT - 1] = {512, 768, 1024, 2048, 3072};
    enum rsa_size size = RSA_512;

    while (size < RSA_4096 && bits > limits[size])
        size++;
    return size;
}
