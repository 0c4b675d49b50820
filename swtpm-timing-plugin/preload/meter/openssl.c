/*
 * Stands between libtpms and OpenSSL. Each function tells the meter and passes
 * the call on unchanged.
 *
 * Only calls that libtpms itself makes during a command count. That leaves out
 * what OpenSSL does inside a call, and swtpm's encryption of the stored state.
 * imports.c refuses a libtpms that has other ways to work.
 * It relies on these functions making no tail calls; see meson.build.
 */
#include <openssl/aes.h>
#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/rsa.h>
#include <openssl/sha.h>
#include <strings.h>

#include "meter/meter.h"
#include "meter/selftest.h"
#include "swtpm/intercept.h"

#define METERED() (meter_is_running() && intercept_in_libtpms(__builtin_return_address(0)))

/* Hashes. A context counts the bits that it has taken in Nl. */

#define INTERCEPT_HASH(name, context_type)                                                         \
    EXPORT int name##_Update(context_type *c, const void *data, size_t len) /* NOLINT */           \
    {                                                                                              \
        if (METERED())                                                                             \
            meter_hash_update(HASH_##name, c, c->num, (struct bytes){data, len});                  \
        return REAL(name##_Update)(c, data, len);                                                  \
    }                                                                                              \
    EXPORT int name##_Final(unsigned char *md, context_type *c) /* NOLINT */                       \
    {                                                                                              \
        if (METERED())                                                                             \
            meter_hash_final(HASH_##name, c, c->Nl / 8);                                           \
        return REAL(name##_Final)(md, c);                                                          \
    }

INTERCEPT_HASH(SHA1, SHA_CTX)
INTERCEPT_HASH(SHA256, SHA256_CTX)
INTERCEPT_HASH(SHA384, SHA512_CTX)
INTERCEPT_HASH(SHA512, SHA512_CTX)

/* Returns HASH_COUNT for a digest that has no op. */
static enum hash hash_of(const EVP_MD *digest)
{
    switch (digest ? EVP_MD_get_type(digest) : NID_undef) {
    case NID_sha1:
        return HASH_SHA1;
    case NID_sha256:
        return HASH_SHA256;
    case NID_sha384:
        return HASH_SHA384;
    case NID_sha512:
        return HASH_SHA512;
    default:
        meter_miss("a hash");
        return HASH_COUNT;
    }
}

static void count_kdf(EVP_KDF_CTX *context, size_t size, const OSSL_PARAM *parameters)
{
    const OSSL_PARAM *digest = OSSL_PARAM_locate_const(parameters, OSSL_KDF_PARAM_DIGEST);
    const OSSL_PARAM *secret = OSSL_PARAM_locate_const(parameters, OSSL_KDF_PARAM_SECRET);
    const OSSL_PARAM *info = OSSL_PARAM_locate_const(parameters, OSSL_KDF_PARAM_INFO);
    const char *name = NULL;

    if (!EVP_KDF_is_a(EVP_KDF_CTX_kdf(context), OSSL_KDF_NAME_SSKDF) || !secret || !info ||
        !OSSL_PARAM_get_utf8_string_ptr(digest, &name)) {
        meter_miss("a key derivation");
        return;
    }
    enum hash hash = hash_of(EVP_get_digestbyname(name));
    if (hash != HASH_COUNT)
        meter_kdf(hash, secret->data_size + info->data_size, size);
}

EXPORT int EVP_KDF_derive(EVP_KDF_CTX *ctx, unsigned char *key, size_t keylen,
                          const OSSL_PARAM params[])
{
    if (METERED())
        count_kdf(ctx, keylen, params);
    return REAL(EVP_KDF_derive)(ctx, key, keylen, params);
}

/* Ciphers. The generator of random numbers uses AES_encrypt, and is not counted. */

static void count_cipher(const EVP_CIPHER_CTX *context, const unsigned char *in, int size)
{
    static const char *const modes[] = {
        [EVP_CIPH_ECB_MODE] = "ecb", [EVP_CIPH_CBC_MODE] = "cbc", [EVP_CIPH_CFB_MODE] = "cfb",
        [EVP_CIPH_OFB_MODE] = "ofb", [EVP_CIPH_CTR_MODE] = "ctr",
    };
    int mode = EVP_CIPHER_CTX_get_mode(context);

    /* Only a self-test encrypts one of libtpms's own constants. */
    if (intercept_in_libtpms(in) || size <= 0)
        return;
    const char *name = EVP_CIPHER_CTX_get0_name(context);
    meter_cipher(strncasecmp(name, "aes", 3) == 0   ? "aes"
                 : strncasecmp(name, "des", 3) == 0 ? "tdes"
                                                    : "camellia",
                 8 * EVP_CIPHER_CTX_get_key_length(context),
                 mode >= EVP_CIPH_ECB_MODE && mode <= EVP_CIPH_CTR_MODE ? modes[mode] : "other",
                 EVP_CIPHER_CTX_is_encrypting(context), (size_t)size);
}

EXPORT int EVP_EncryptUpdate(EVP_CIPHER_CTX *ctx, unsigned char *out, int *outl,
                             const unsigned char *in, int inl)
{
    if (METERED())
        count_cipher(ctx, in, inl);
    return REAL(EVP_EncryptUpdate)(ctx, out, outl, in, inl);
}

EXPORT int EVP_DecryptUpdate(EVP_CIPHER_CTX *ctx, unsigned char *out, int *outl,
                             const unsigned char *in, int inl)
{
    if (METERED())
        count_cipher(ctx, in, inl);
    return REAL(EVP_DecryptUpdate)(ctx, out, outl, in, inl);
}

EXPORT void AES_cbc_encrypt(const unsigned char *in, unsigned char *out, size_t length,
                            const AES_KEY *key, unsigned char *ivec, const int enc)
{
    if (METERED())
        meter_cipher("aes", 128, "cbc", enc, length);
    REAL(AES_cbc_encrypt)(in, out, length, key, ivec, enc);
}

/* RSA */

bool meter_longest_pss_salt;

static void count_oaep(EVP_PKEY_CTX *context, int bits)
{
    const EVP_MD *digest = NULL;

    EVP_PKEY_CTX_get_rsa_oaep_md(context, &digest);
    enum hash hash = hash_of(digest);
    if (hash != HASH_COUNT)
        meter_oaep(bits, hash);
}

static void count_rsa(enum rsa_op op, EVP_PKEY_CTX *context, const void *in)
{
    const RSA *key = EVP_PKEY_get0_RSA(EVP_PKEY_CTX_get0_pkey(context));
    int padding = 0;

    if (!key) {
        meter_miss("work with a key that is not RSA");
        return;
    }
    if (meter_rsa_is_self_test(op, selftest_is_rsa_key(RSA_get0_n(key)), in))
        return;
    EVP_PKEY_CTX_get_rsa_padding(context, &padding);
    if (padding == RSA_PKCS1_OAEP_PADDING)
        count_oaep(context, RSA_bits(key));
    meter_rsa(op, RSA_bits(key),
              padding == RSA_PKCS1_OAEP_PADDING ? "oaep"
              : padding == RSA_NO_PADDING       ? "null"
                                                : "rsaes");
}

/* With no buffer for its output, each of the next three only asks for a size. */

EXPORT int EVP_PKEY_encrypt(EVP_PKEY_CTX *ctx, unsigned char *out, size_t *outlen,
                            const unsigned char *in, size_t inlen)
{
    if (METERED() && out)
        count_rsa(RSA_ENCRYPT, ctx, in);
    return REAL(EVP_PKEY_encrypt)(ctx, out, outlen, in, inlen);
}

EXPORT int EVP_PKEY_decrypt(EVP_PKEY_CTX *ctx, unsigned char *out, size_t *outlen,
                            const unsigned char *in, size_t inlen)
{
    if (METERED() && out)
        count_rsa(RSA_DECRYPT, ctx, in);
    return REAL(EVP_PKEY_decrypt)(ctx, out, outlen, in, inlen);
}

EXPORT int EVP_PKEY_sign(EVP_PKEY_CTX *ctx, unsigned char *sig, size_t *siglen,
                         const unsigned char *tbs, size_t tbslen)
{
    int padding = 0;

    if (METERED() && sig)
        count_rsa(RSA_SIGN, ctx, tbs);
    if (meter_longest_pss_salt && meter_is_running() &&
        EVP_PKEY_is_a(EVP_PKEY_CTX_get0_pkey(ctx), "RSA") &&
        EVP_PKEY_CTX_get_rsa_padding(ctx, &padding) > 0 && padding == RSA_PKCS1_PSS_PADDING)
        EVP_PKEY_CTX_set_rsa_pss_saltlen(ctx, RSA_PSS_SALTLEN_MAX);
    return REAL(EVP_PKEY_sign)(ctx, sig, siglen, tbs, tbslen);
}

EXPORT int EVP_PKEY_verify(EVP_PKEY_CTX *ctx, const unsigned char *sig, size_t siglen,
                           const unsigned char *tbs, size_t tbslen)
{
    if (METERED())
        count_rsa(RSA_VERIFY, ctx, tbs);
    return REAL(EVP_PKEY_verify)(ctx, sig, siglen, tbs, tbslen);
}

EXPORT int RSA_sign(int type, const unsigned char *m, unsigned int m_length, unsigned char *sigret,
                    unsigned int *siglen, RSA *rsa)
{
    if (METERED())
        meter_rsa(RSA_SIGN, RSA_bits(rsa), NULL);
    return REAL(RSA_sign)(type, m, m_length, sigret, siglen, rsa);
}

EXPORT int RSA_private_encrypt(int flen, const unsigned char *from, unsigned char *to, RSA *rsa,
                               int padding)
{
    if (METERED())
        meter_rsa(RSA_SIGN, RSA_bits(rsa), NULL);
    return REAL(RSA_private_encrypt)(flen, from, to, rsa, padding);
}

EXPORT int RSA_verify(int type, const unsigned char *m, unsigned int m_length,
                      const unsigned char *sigbuf, unsigned int siglen, RSA *rsa)
{
    if (METERED())
        meter_rsa(RSA_VERIFY, RSA_bits(rsa), NULL);
    return REAL(RSA_verify)(type, m, m_length, sigbuf, siglen, rsa);
}

EXPORT int RSA_generate_key_ex(RSA *rsa, int bits, BIGNUM *e, BN_GENCB *cb)
{
    if (METERED())
        meter_rsa(RSA_KEYGEN, bits, NULL);
    return REAL(RSA_generate_key_ex)(rsa, bits, e, cb);
}

/* libtpms 0.10's way to the same. Only the key that comes out tells its kind and size. */
EXPORT int EVP_PKEY_generate(EVP_PKEY_CTX *ctx, EVP_PKEY **ppkey)
{
    int result = REAL(EVP_PKEY_generate)(ctx, ppkey);

    if (!METERED() || result <= 0)
        return result;
    if (EVP_PKEY_is_a(*ppkey, "RSA"))
        meter_rsa(RSA_KEYGEN, EVP_PKEY_get_bits(*ppkey), NULL);
    else
        meter_miss("the making of a key that is not RSA");
    return result;
}

EXPORT int BN_mod_exp(BIGNUM *r, const BIGNUM *a, const BIGNUM *p, const BIGNUM *m, BN_CTX *ctx)
{
    if (METERED())
        meter_modular_power(BN_num_bits(m));
    return REAL(BN_mod_exp)(r, a, p, m, ctx);
}

/* Elliptic curves. libtpms builds its groups from their numbers, so they have no names. */

static enum curve curve_of(const EC_GROUP *group)
{
    const BIGNUM *order = EC_GROUP_get0_order(group);
    int bits = EC_GROUP_get_degree(group);

    /* The orders begin ffffffff0 (P-256), fffffffff (BN-256) and fffffffef (SM2). */
    if (bits == 256 && !BN_is_bit_set(order, 224))
        return CURVE_SM2;
    if (bits == 256)
        return BN_is_bit_set(order, 223) ? CURVE_BN256 : CURVE_P256;
    return bits <= 192   ? CURVE_P192
           : bits <= 224 ? CURVE_P224
           : bits <= 384 ? CURVE_P384
           : bits <= 521 ? CURVE_P521
                         : CURVE_BN638;
}

static void count_ecdsa(enum ecc_op op, const unsigned char *digest, int size, const EC_KEY *key)
{
    if (selftest_is_ecc_digest((struct bytes){digest, size > 0 ? (size_t)size : 0}))
        meter_self_test();
    else
        meter_ecc(op, curve_of(EC_KEY_get0_group(key)));
}

EXPORT ECDSA_SIG *ECDSA_do_sign(const unsigned char *dgst, int dgst_len, EC_KEY *eckey)
{
    if (METERED())
        count_ecdsa(ECC_SIGN, dgst, dgst_len, eckey);
    return REAL(ECDSA_do_sign)(dgst, dgst_len, eckey);
}

EXPORT int ECDSA_do_verify(const unsigned char *dgst, int dgst_len, const ECDSA_SIG *sig,
                           EC_KEY *eckey)
{
    if (METERED())
        count_ecdsa(ECC_VERIFY, dgst, dgst_len, eckey);
    return REAL(ECDSA_do_verify)(dgst, dgst_len, sig, eckey);
}

/* libtpms calls this only for a random scalar, a random number of times, and then multiplies. */
EXPORT int EC_KEY_generate_key(EC_KEY *key)
{
    if (METERED())
        meter_curve_used(curve_of(EC_KEY_get0_group(key)));
    return REAL(EC_KEY_generate_key)(key);
}

/* A sum of two products is the heart of every verification, and is priced as one. */
static void count_product(const EC_GROUP *group, const BIGNUM *of_generator, const BIGNUM *of_point)
{
    if (!of_generator && selftest_is_ecdh(of_point, meter_is_in_self_test()))
        meter_self_test();
    else if (of_generator && of_point)
        meter_ecc(ECC_VERIFY, curve_of(group));
    else
        meter_product(curve_of(group), of_point && BN_is_one(of_point));
}

EXPORT int EC_POINT_mul(const EC_GROUP *group, EC_POINT *r, const BIGNUM *n, const EC_POINT *q,
                        const BIGNUM *m, BN_CTX *ctx)
{
    if (METERED())
        count_product(group, n, m);
    return REAL(EC_POINT_mul)(group, r, n, q, m, ctx);
}

EXPORT int EC_POINTs_mul(const EC_GROUP *group, EC_POINT *r, const BIGNUM *n, size_t num,
                         const EC_POINT *p[], const BIGNUM *m[], BN_CTX *ctx)
{
    if (METERED())
        meter_ecc(ECC_VERIFY, curve_of(group));
    return REAL(EC_POINTs_mul)(group, r, n, num, p, m, ctx);
}
