/*
 * The work that one command did. The meter fills it in without regard to any chip, and the
 * pricer reads it without parsing any command.
 */
#pragma once

#include <stdint.h>

enum hash { HASH_SHA1, HASH_SHA256, HASH_SHA384, HASH_SHA512, HASH_COUNT };

/* RSA_DERIVE makes a primary key from the TPM's seed; RSA_KEYGEN makes a random key. */
enum rsa_op {
    RSA_SIGN,
    RSA_VERIFY,
    RSA_ENCRYPT,
    RSA_DECRYPT,
    RSA_KEYGEN,
    RSA_DERIVE,
    RSA_OP_COUNT
};
enum rsa_size { RSA_512, RSA_768, RSA_1024, RSA_2048, RSA_3072, RSA_4096, RSA_SIZE_COUNT };

enum ecc_op { ECC_SIGN, ECC_VERIFY, ECC_MULTIPLY, ECC_KEYGEN, ECC_OP_COUNT };
enum curve {
    CURVE_P192,
    CURVE_P224,
    CURVE_P256,
    CURVE_P384,
    CURVE_P521,
    CURVE_BN256,
    CURVE_BN638,
    CURVE_SM2,
    CURVE_ED25519, /* only extensions use it */
    CURVE_COUNT
};

/* An op is one kind of work. Compiled settings and traces spell it by name, never by number. */
enum {
    OP_COMMAND,
    OP_IN_BYTE,
    OP_OUT_BYTE,
    OP_NV_WRITE,
    OP_CIPHER_BLOCK,
    OP_HMAC, /* TPM 2.0 only: what handling a key adds to the hash blocks of one HMAC */
    OP_FIRST_HASH,
    OP_FIRST_RSA = OP_FIRST_HASH + HASH_COUNT,
    OP_FIRST_ECC = OP_FIRST_RSA + RSA_OP_COUNT * RSA_SIZE_COUNT,
    OP_MLDSA_KEYGEN = OP_FIRST_ECC + ECC_OP_COUNT * CURVE_COUNT, /* ML-DSA-44, in extensions */
    OP_MLDSA_SIGN,
    OP_MLDSA_VERIFY,
    OP_COUNT
};

#define OP_HASH(hash) (OP_FIRST_HASH + (int)(hash))
#define OP_RSA(op, size) (OP_FIRST_RSA + (int)(op)*RSA_SIZE_COUNT + (int)(size))
#define OP_ECC(op, curve) (OP_FIRST_ECC + (int)(op)*CURVE_COUNT + (int)(curve))

#define NAME_SIZE 64

/* swtpm_timing/pricing mirrors this structure. */
struct work {
    char command[NAME_SIZE];
    char variant[NAME_SIZE]; /* key and scheme, as in "rsa2048:rsapss"; may be empty */
    uint32_t rc;
    uint32_t template_id; /* tells primary keys apart; 0 for every other command */
    int64_t idle_ns;      /* since the previous reply */
    uint32_t counts[OP_COUNT];
};

extern const char *const op_names[OP_COUNT];
extern const char *const hash_names[HASH_COUNT];
extern const char *const rsa_key_names[RSA_SIZE_COUNT];
extern const char *const curve_names[CURVE_COUNT];

/* Returns a bound on the ops that have a count. Most commands have none of the many later ones. */
int work_op_bound(const struct work *work);

/* Returns -1 for a name that is no op's. */
int op_by_name(const char *name);

/* A size between two of the priced ones counts as the larger. */
enum rsa_size rsa_size_of(uint32_t bits);
