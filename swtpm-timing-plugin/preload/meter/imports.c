/*
 * Decides whether a libtpms can be metered, from the functions that it imports and not from its
 * version: one release can be built in ways that hide its work, and the next may hide none.
 *
 * Each import must be intercepted, or be the C library's, or be listed here as free. And libtpms
 * must import a function for each kind of work, or else it does that work with code of its own.
 */
#include "meter/imports.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <openssl/crypto.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "swtpm/intercept.h"
#include "swtpm/refuse.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CANNOT_METER "cannot see the work of %s: "

/* clang-format off */
static const char *const free_functions[] = {
    /* The compiler's, and OpenSSL's plumbing. */
    "_*", "BIO_*", "CRYPTO_free", "CRYPTO_memcmp", "ERR_*", "OPENSSL_cleanse", "OSSL_PARAM_*",
    /* These prepare or finish work that another function does. */
    "*_new", "*_new_*", "*_free", "*_fetch", "*_init", "*_Init", "*Init_ex", "*_get_*", "*_get[01]*",
    "*_set_*", "*_set[01]*", "*_size", "BN_CTX_*", "EVP_CIPHER_CTX_*", "EVP_??cryptFinal*",
    "EVP_PKEY_assign", "EVP_PKEY_fromdata", "EVP_aes_*", "EVP_camellia_*", "EVP_des_*",
    "RSA_padding_add_PKCS1_type_1",
    /* Arithmetic that is a small part of some op, and is in its price. */
    "BN_add", "BN_add_word", "BN_bin2bn", "BN_bn2bin*", "BN_cmp", "BN_copy", "BN_div", "BN_dup",
    "BN_gcd", "BN_is_bit_set", "BN_is_odd", "BN_is_one", "BN_is_zero", "BN_?shift", "BN_mask_bits",
    "BN_mod_add", "BN_mod_inverse", "BN_mod_mul", "BN_mul", "BN_num_bits", "BN_sub", "BN_value_one",
    "EC_POINT_add",
    /* Random numbers, which are priced by the byte that leaves the TPM. */
    "AES_encrypt", "DES_random_key", "RAND_add", "RAND_bytes",
    /* Not modelled: the blocks of a CMAC, and of a TPM 1.2 session that AES encrypts. */
    "AES_ofb128_encrypt", "Camellia_encrypt", "DES_ecb3_encrypt",
};
/* clang-format on */

static const struct {
    const char *work;
    const char *function;
    const char *or_else;
} needed[] = {
    {"hashes", "SHA256_Update", NULL},
    {"ciphers", "EVP_EncryptUpdate", NULL},
    {"RSA signatures", "EVP_PKEY_sign", NULL},
    {"RSA decryption", "EVP_PKEY_decrypt", NULL},
    {"RSA keys", "EVP_PKEY_generate", "RSA_generate_key_ex"},
    {"primary RSA keys", "BN_mod_exp", NULL},
    {"ECDSA", "ECDSA_do_sign", NULL},
    {"elliptic curves", "EC_POINT_mul", NULL},
};

struct symbols {
    const ElfW(Sym) * table;
    const char *names;
    size_t count; /* of those at the start, among which are all the imports */
};

static struct symbols symbols_of(const struct link_map *library)
{
    struct symbols symbols = {0};

    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        /* On some processors the loader has added the library's address already. */
        uintptr_t base = entry->d_un.d_ptr < library->l_addr ? library->l_addr : 0;
        const void *address = (const void *)(base + entry->d_un.d_ptr); /* NOLINT */

        if (entry->d_tag == DT_SYMTAB)
            symbols.table = address;
        else if (entry->d_tag == DT_STRTAB)
            symbols.names = address;
        /* The second word of either kind of hash table: all symbols, or the first defined one. */
        else if (entry->d_tag == DT_GNU_HASH || (entry->d_tag == DT_HASH && !symbols.count))
            symbols.count = ((const uint32_t *)address)[1];
    }
    if (!symbols.table || !symbols.names)
        symbols.count = 0;
    return symbols;
}

/* Returns NULL for a symbol that is no import. */
static const char *import_at(const struct symbols *symbols, size_t index)
{
    const ElfW(Sym) *symbol = &symbols->table[index];

    return symbol->st_shndx == SHN_UNDEF && symbol->st_name ? symbols->names + symbol->st_name
                                                            : NULL;
}

static bool imports(const struct symbols *symbols, const char *function)
{
    for (size_t i = 0; function && i < symbols->count; i++) {
        const char *name = import_at(symbols, i);

        if (name && strcmp(name, function) == 0)
            return true;
    }
    return false;
}

static struct link_map *library_at(const void *address)
{
    struct link_map *library = NULL;
    Dl_info unused;

    return dladdr1(address, &unused, (void **)&library, RTLD_DL_LINKMAP) ? library : NULL;
}

static bool is_free(const char *function)
{
    for (size_t i = 0; i < COUNT(free_functions); i++) {
        if (fnmatch(free_functions[i], function, 0) == 0)
            return true;
    }
    return false;
}

/* False also if a library that was preloaded ahead of the plugin takes the call. */
static bool is_intercepted(const char *function)
{
    return library_at(dlsym(RTLD_DEFAULT, function)) == library_at(needed);
}

static void check_each_import(const char *path, const struct symbols *symbols)
{
    void *libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);

    for (size_t i = 0; i < symbols->count; i++) {
        const char *name = import_at(symbols, i);

        if (name && !is_free(name) && !dlsym(libc, name) && !is_intercepted(name))
            refuse(CANNOT_METER "it calls %s, which the plugin does not meter; use a newer "
                                "swtpm-timing, or libtpms 0.9 or 0.10 built with OpenSSL",
                   path, name);
    }
    dlclose(libc);
}

static void check_each_work(const char *path, const struct symbols *symbols)
{
    for (size_t i = 0; i < COUNT(needed); i++) {
        if (!imports(symbols, needed[i].function) && !imports(symbols, needed[i].or_else))
            refuse(CANNOT_METER "it does not call OpenSSL's %s for %s; use a libtpms built with a "
                                "shared OpenSSL, and without --disable-use-openssl-functions",
                   path, needed[i].function, needed[i].work);
    }
}

/* The plugin looks into libtpms's keys and contexts, which only their own OpenSSL can read. */
static void check_same_openssl(const char *path)
{
    void *libtpms = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    const struct link_map *theirs = library_at(dlsym(libtpms, "OpenSSL_version"));

    if (theirs != library_at(OpenSSL_version(OPENSSL_VERSION)))
        refuse(CANNOT_METER "it uses another OpenSSL than the plugin's, which is %s; build "
                            "swtpm-timing again on this system",
               path, OpenSSL_version(OPENSSL_VERSION_STRING));
    dlclose(libtpms);
}

void imports_check(void)
{
    const struct link_map *libtpms = library_at(intercept_next("TPMLIB_Process"));
    struct symbols symbols = symbols_of(libtpms);

    check_each_import(libtpms->l_name, &symbols);
    check_each_work(libtpms->l_name, &symbols);
    check_same_openssl(libtpms->l_name);
}
