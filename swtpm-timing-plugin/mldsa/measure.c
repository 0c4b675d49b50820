/*
 * usage: measure-mldsa memory|time LIBRARY...
 *
 * Runs create, sign and verify for P-256, for Ed25519, and for each library of ML-DSA alone and
 * with Ed25519. The curves are OpenSSL's. Each line is: SCHEME LIBRARY OPERATION FIGURE.
 *
 * For `time` the figure is the mean microseconds. For `memory`, run this under massif: the figure
 * is the ids of two processes, of which the first does the operation and the second nothing. A
 * ballast on the heap and on the stack puts the peak of each at that point.
 */
#include <dlfcn.h>
#include <err.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "mldsa.h"

#define HEAP_BALLAST (16 << 20)
#define STACK_BALLAST 4096
#define TIMED_RUNS 300

enum operation { CREATE, SIGN, VERIFY, OPERATION_COUNT };

static const char *const operation_names[OPERATION_COUNT] = {"create", "sign", "verify"};

/* Keys, signatures and the message are made beforehand and kept here, so they are not counted. */
static uint8_t message[32];

static struct curve {
    const char *type;
    const char *group;
    const char *digest;
    EVP_PKEY *key;
    uint8_t signature[80];
    size_t signature_size;
} p256 = {.type = "EC", .group = "P-256", .digest = "SHA256"}, ed25519 = {.type = "ED25519"};

static struct lattice {
    __typeof__(mldsa_generate) *generate;
    __typeof__(mldsa_sign) *sign;
    __typeof__(mldsa_verify) *verify;
    uint8_t public_key[MLDSA_PUBLIC_SIZE];
    uint8_t private_key[MLDSA_PRIVATE_SIZE];
    uint8_t signature[MLDSA_SIGNATURE_SIZE];
} mldsa;

struct scheme {
    const char *name;
    struct curve *curve;
    struct lattice *lattice;
};

static void require(bool holds)
{
    if (!holds)
        errx(EXIT_FAILURE, "an operation failed");
}

static void run_curve(struct curve *curve, enum operation operation)
{
    if (operation == CREATE) {
        EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, curve->type, curve->group);

        require(key);
        EVP_PKEY_free(curve->key);
        curve->key = key;
        return;
    }
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (operation == SIGN) {
        curve->signature_size = sizeof curve->signature;
        require(EVP_DigestSignInit_ex(context, NULL, curve->digest, NULL, NULL, curve->key, NULL) ==
                1);
        require(EVP_DigestSign(context, curve->signature, &curve->signature_size, message,
                               sizeof message) == 1);
    } else {
        require(EVP_DigestVerifyInit_ex(context, NULL, curve->digest, NULL, NULL, curve->key,
                                        NULL) == 1);
        require(EVP_DigestVerify(context, curve->signature, curve->signature_size, message,
                                 sizeof message) == 1);
    }
    EVP_MD_CTX_free(context);
}

/* The message also serves as the seed, and as the signature's randomness. */
static void run_lattice(struct lattice *keys, enum operation operation)
{
    if (operation == CREATE)
        keys->generate(keys->public_key, keys->private_key, message);
    else if (operation == SIGN)
        keys->sign(keys->signature, keys->private_key, message, sizeof message, message);
    else
        require(keys->verify(keys->public_key, MLDSA_PUBLIC_SIZE, message, sizeof message,
                             keys->signature, MLDSA_SIGNATURE_SIZE));
}

__attribute__((noinline)) static void run(const struct scheme *scheme, enum operation operation)
{
    volatile char ballast[STACK_BALLAST];

    ballast[0] = 0;
    if (scheme->curve)
        run_curve(scheme->curve, operation);
    if (scheme->lattice)
        run_lattice(scheme->lattice, operation);
    ballast[1] = ballast[0];
}

static int run_in_a_child(const struct scheme *scheme, enum operation operation)
{
    static void *volatile ballast;
    int status = 1;
    pid_t child = fork();

    if (child == 0) {
        ballast = malloc(HEAP_BALLAST);
        run(scheme, operation);
        free(ballast);
        _exit(EXIT_SUCCESS);
    }
    require(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    return child;
}

static double cpu_us(void)
{
    struct timespec now;

    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* Every scheme gets the same messages, so the variants of ML-DSA make the same attempts. */
static void measure(const struct scheme *scheme, const char *library, bool is_for_massif)
{
    double mean_us[OPERATION_COUNT] = {0};

    for (int count = 0; count < (is_for_massif ? 1 : TIMED_RUNS); count++) {
        memcpy(message, &count, sizeof count);
        for (enum operation operation = CREATE; operation < OPERATION_COUNT; operation++) {
            double start_us = cpu_us();

            run(scheme, operation);
            mean_us[operation] += (cpu_us() - start_us) / TIMED_RUNS;
        }
    }
    for (enum operation operation = CREATE; operation < OPERATION_COUNT; operation++) {
        const struct scheme nothing = {0};

        dprintf(STDOUT_FILENO, "%s %s %s ", scheme->name, library, operation_names[operation]);
        if (is_for_massif)
            dprintf(STDOUT_FILENO, "%d,%d\n", run_in_a_child(scheme, operation),
                    run_in_a_child(&nothing, operation));
        else
            dprintf(STDOUT_FILENO, "%.1f\n", mean_us[operation]);
    }
}

static void load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);

    if (!library)
        errx(EXIT_FAILURE, "%s", dlerror());
    *(void **)&mldsa.generate = dlsym(library, "mldsa_generate");
    *(void **)&mldsa.sign = dlsym(library, "mldsa_sign");
    *(void **)&mldsa.verify = dlsym(library, "mldsa_verify");
    require(mldsa.generate && mldsa.sign && mldsa.verify);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        errx(EXIT_FAILURE, "this is a part of `swtpm-timing reproduce post-quantum`");
    bool is_for_massif = strcmp(argv[1], "memory") == 0;

    /* OpenSSL sets itself up on first use. */
    for (enum operation operation = CREATE; operation < OPERATION_COUNT; operation++) {
        run_curve(&p256, operation);
        run_curve(&ed25519, operation);
    }
    measure(&(struct scheme){"p256", &p256, NULL}, "-", is_for_massif);
    measure(&(struct scheme){"ed25519", &ed25519, NULL}, "-", is_for_massif);
    for (int i = 2; i < argc; i++) {
        load(argv[i]);
        measure(&(struct scheme){"mldsa", NULL, &mldsa}, basename(argv[i]), is_for_massif);
        measure(&(struct scheme){"hybrid", &ed25519, &mldsa}, basename(argv[i]), is_for_massif);
    }
    return EXIT_SUCCESS;
}
