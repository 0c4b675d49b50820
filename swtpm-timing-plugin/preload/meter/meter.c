#include "meter/meter.h"

#include <stdio.h>
#include <string.h>

#include "common/tpm2.h"
#include "meter/selftest.h"

#define CIPHER_BLOCK_SIZE 16
#define SHA1_SIZE 20

static const size_t digest_sizes[HASH_COUNT] = {SHA1_SIZE, 32, 48, 64};

/* swtpm runs one command at a time. */
static struct {
    bool running;
    bool tpm2;
    struct bytes request;
    struct work work;
    struct keys_used used;
    char cipher[NAME_SIZE];
    size_t cipher_bytes;
    bool derived_key;
    bool saw_public_key_work;
    const char *missed;
    bool sum_begun;
    int last_ecc_op;            /* 0 if none */
    const void *self_test_hash; /* the context that hashes a test vector */
    struct {
        const void *context; /* it has begun with the pad of a test's key */
        unsigned vectors;    /* how many of its pieces are libtpms's own */
        size_t vector_bytes;
        bool has_tested_inner; /* so that the next such hash is the test's outer one */
    } hmac;
    struct {
        bool may_have_begun;
        enum rsa_op second_step;
        const void *input; /* of the second step */
    } rsa_test;
    uint64_t last_hash_bytes;
    size_t last_updates[2];      /* the sizes of the last two pieces hashed */
    uint64_t loaded_state_bytes; /* 0 once its digest has been checked */
} meter;

void meter_begin(bool tpm2, struct bytes request)
{
    memset(&meter, 0, sizeof meter);
    meter.running = true;
    meter.tpm2 = tpm2;
    meter.request = request;
}

struct work *meter_end(struct bytes response)
{
    uint32_t most = 0;

    for (int hash = 0; hash < HASH_COUNT; hash++) {
        if (meter.work.counts[OP_HASH(hash)] > most) {
            most = meter.work.counts[OP_HASH(hash)];
            meter.used.hash = hash_names[hash];
        }
    }
    meter.running = false;
    wire_describe(meter.tpm2, meter.request, response, &meter.used, &meter.work);
    if (meter.tpm2 && meter.work.rc == 0 && wire_code(meter.request) == TPM2_CC_STARTUP)
        selftest_expect();
    return &meter.work;
}

bool meter_is_running(void)
{
    return meter.running;
}

static void add(int op, uint64_t count)
{
    meter.work.counts[op] += (uint32_t)count;
}

static void take_back(int op, uint64_t count)
{
    if (meter.work.counts[op] >= count)
        meter.work.counts[op] -= (uint32_t)count;
}

static size_t block_size(enum hash hash)
{
    return hash >= HASH_SHA384 ? 128 : 64;
}

/* The padding is one byte and the length, which takes an eighth of a block. */
static uint64_t padded_blocks(enum hash hash, uint64_t bytes)
{
    return (bytes + block_size(hash) / 8) / block_size(hash) + 1;
}

void meter_hash_update(enum hash hash, const void *context, size_t buffered, struct bytes data)
{
    if (meter.tpm2 && buffered == 0 && selftest_is_hmac_pad(data)) {
        meter.self_test_hash = meter.hmac.has_tested_inner ? context : NULL;
        memset(&meter.hmac, 0, sizeof meter.hmac);
        meter.hmac.context = context;
    } else if (context == meter.hmac.context && selftest_is_vector(data)) {
        meter.hmac.vectors++;
        meter.hmac.vector_bytes += data.size;
    }
    /* EC-Schnorr's test shows itself only in the hash that follows each of its multiplications. */
    if (meter.last_ecc_op && selftest_is_ecc_digest(data)) {
        meter.self_test_hash = context;
        take_back(meter.last_ecc_op, 1);
        meter.last_ecc_op = 0;
    }
    if (context != meter.self_test_hash)
        add(OP_HASH(hash), (buffered + data.size) / block_size(hash));
    meter.last_updates[0] = meter.last_updates[1];
    meter.last_updates[1] = data.size;
}

/* RFC 2104: an HMAC ends with a hash of just two pieces, the padded key and the inner digest. */
static bool ends_hmac(enum hash hash, uint64_t total_bytes)
{
    return meter.last_updates[0] == block_size(hash) &&
           meter.last_updates[1] == digest_sizes[hash] &&
           total_bytes == block_size(hash) + digest_sizes[hash];
}

void meter_hash_final(enum hash hash, const void *context, uint64_t total_bytes)
{
    /* Outside a test, an HMAC has at most one piece of libtpms's own: a short label. */
    bool is_test = context == meter.hmac.context &&
                   (meter.hmac.vectors > 1 || meter.hmac.vector_bytes >= block_size(HASH_SHA256));

    if (context == meter.hmac.context)
        meter.hmac.context = NULL;
    if (context == meter.self_test_hash) {
        meter.self_test_hash = NULL;
        return;
    }
    if (is_test) {
        take_back(OP_HASH(hash), total_bytes / block_size(hash));
        meter.hmac.has_tested_inner = true;
        return;
    }
    add(OP_HASH(hash), padded_blocks(hash, total_bytes % block_size(hash)));
    if (meter.tpm2 && ends_hmac(hash, total_bytes))
        add(OP_HMAC, 1);
    meter.last_hash_bytes = total_bytes;
    if (total_bytes + SHA1_SIZE == meter.loaded_state_bytes) {
        take_back(OP_HASH(hash), padded_blocks(hash, total_bytes));
        meter.loaded_state_bytes = 0;
    }
}

/* The TPM 1.2 emulator ends each state file with a SHA-1 digest of it. A chip has no such file. */
void meter_state_stored(size_t size)
{
    if (!meter.tpm2 && meter.last_hash_bytes + SHA1_SIZE == size)
        take_back(OP_HASH(HASH_SHA1), padded_blocks(HASH_SHA1, meter.last_hash_bytes));
    meter.last_hash_bytes = 0;
    add(OP_NV_WRITE, 1);
}

void meter_state_loaded(size_t size)
{
    if (!meter.tpm2)
        meter.loaded_state_bytes = size;
}

/* A command is named after the key that it makes, or else after the first that it uses. */
static void use_key(const char *name, bool made)
{
    if (made || !meter.used.key)
        meter.used.key = name;
}

/*
 * An RSA self-test encrypts and then decrypts, or signs and then verifies. No command does that
 * with a guest's keys. So the first step is counted, and taken back when the second follows. Some
 * tests go on to a known answer, which they put in the second step's buffer.
 */
bool meter_rsa_is_self_test(enum rsa_op op, bool has_test_key, const void *input)
{
    static struct work work_before;
    static struct keys_used used_before;
    bool is_second_step = meter.rsa_test.may_have_begun && op == meter.rsa_test.second_step;

    meter.rsa_test.may_have_begun = false;
    if (!meter.tpm2 || !has_test_key)
        return false;
    if (op == RSA_ENCRYPT || op == RSA_SIGN) {
        meter.rsa_test.may_have_begun = true;
        meter.rsa_test.second_step = op == RSA_SIGN ? RSA_VERIFY : RSA_DECRYPT;
        work_before = meter.work;
        used_before = meter.used;
        return false;
    }
    if (is_second_step) {
        meter.rsa_test.input = input;
        meter.work = work_before;
        meter.used = used_before;
    }
    return input == meter.rsa_test.input;
}

void meter_rsa(enum rsa_op op, int bits, const char *padding)
{
    enum rsa_size size = rsa_size_of((uint32_t)bits);

    meter.saw_public_key_work = true;
    add(OP_RSA(op, size), 1);
    use_key(rsa_key_names[size], op == RSA_KEYGEN || op == RSA_DERIVE);
    meter.used.padding = padding;
}

/* OpenSSL pads out of our sight. RFC 8017, 7.1: the label's digest, and MGF1 for the two masks. */
void meter_oaep(int bits, enum hash hash)
{
    size_t digest_size = digest_sizes[hash];
    size_t modulus_size = ((size_t)bits + 7) / 8;

    if (modulus_size <= digest_size)
        return;
    size_t masked_size = modulus_size - digest_size - 1;
    size_t mask_digests = (masked_size + digest_size - 1) / digest_size;
    add(OP_HASH(hash), 1 + mask_digests * padded_blocks(hash, digest_size + 4) +
                           padded_blocks(hash, masked_size + 4));
}

/* KDFe, which libtpms 0.10 leaves to OpenSSL. SP 800-56C: each digest is of a counter and the
 * input. */
void meter_kdf(enum hash hash, size_t input_size, size_t output_size)
{
    size_t digests = (output_size + digest_sizes[hash] - 1) / digest_sizes[hash];

    add(OP_HASH(hash), digests * padded_blocks(hash, 4 + input_size));
}

/*
 * TPM 1.2 raises to a power only for DAA. TPM 2.0 does so to test the candidate
 * primes of a primary key. How many it tries depends on the TPM's seed, so the
 * first stands for the whole key.
 */
void meter_modular_power(int modulus_bits)
{
    if (!meter.tpm2) {
        meter_rsa(RSA_DECRYPT, modulus_bits, NULL);
    } else if (!meter.derived_key && wire_creates_object(meter.request)) {
        meter.derived_key = true;
        meter_rsa(RSA_DERIVE, 2 * modulus_bits, NULL);
    }
}

void meter_ecc(enum ecc_op op, enum curve curve)
{
    if (op == ECC_MULTIPLY && wire_creates_object(meter.request))
        op = ECC_KEYGEN;
    meter.saw_public_key_work = true;
    meter.last_ecc_op = OP_ECC(op, curve);
    add(meter.last_ecc_op, 1);
    meter_curve_used(curve);
}

/* SM2's key exchange needs 1P + xQ. libtpms 0.9 asks for that sum, and 0.10 for its two products.
 */
void meter_product(enum curve curve, bool by_one)
{
    bool ends_sum = meter.sum_begun;

    if (ends_sum)
        take_back(meter.last_ecc_op, 1);
    meter.sum_begun = by_one && !ends_sum;
    meter_ecc(ends_sum ? ECC_VERIFY : ECC_MULTIPLY, curve);
}

/* The last curve, since a self-test's comes before the command's own. */
void meter_curve_used(enum curve curve)
{
    use_key(curve_names[curve], true);
}

void meter_cipher(const char *cipher, int key_bits, const char *mode, bool encrypt, size_t size)
{
    add(OP_CIPHER_BLOCK, (size + CIPHER_BLOCK_SIZE - 1) / CIPHER_BLOCK_SIZE);
    if (size > meter.cipher_bytes) {
        meter.cipher_bytes = size;
        (void)snprintf(meter.cipher, sizeof meter.cipher, "%s%d:%s:%s", cipher, key_bits, mode,
                       encrypt ? "encrypt" : "decrypt");
        meter.used.cipher = meter.cipher;
    }
}

bool meter_is_in_self_test(void)
{
    uint32_t code = wire_code(meter.request);

    return code == TPM2_CC_SELF_TEST || code == TPM2_CC_INCREMENTAL_SELF_TEST;
}

void meter_self_test(void)
{
    meter.saw_public_key_work = true;
}

void meter_miss(const char *what)
{
    meter.missed = what;
}

const char *meter_missed(void)
{
    return meter.missed;
}

bool meter_saw_public_key_work(void)
{
    return meter.saw_public_key_work;
}
