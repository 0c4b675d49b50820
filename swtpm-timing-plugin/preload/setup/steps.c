#include "setup/steps.h"

#include <libtpms/tpm_error.h>
#include <libtpms/tpm_library.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/bytes.h"
#include "meter/wire.h"
#include "swtpm/intercept.h"
#include "swtpm/refuse.h"

#define ALG_ECC 0x23
#define NV_PIECE_SIZE 1024
#define SERIAL_SIZE 12
#define SIGNATURE_SIZE 71 /* half of all ECDSA signatures on P-256 have this length in DER */
#define SEQUENCE_HEAD_SIZE 4

struct buffer {
    uint8_t data[4096];
    size_t size;
};

static unsigned char *response;
static uint32_t response_capacity;

static void require(bool is_right)
{
    if (!is_right)
        refuse("cannot set up the new TPM: the steps are damaged, or another version of "
               "swtpm-timing wrote them");
}

static struct buffer next_bytes(char **line)
{
    struct buffer found = {0};
    const char *hex = strsep(line, " ");

    require(hex && OPENSSL_hexstr2buf_ex(found.data, sizeof found.data, &found.size, hex, '\0'));
    return found;
}

static uint32_t next_number(char **line)
{
    struct buffer found = next_bytes(line);

    return number_at((struct bytes){found.data, found.size}, 0, found.size);
}

static void append(struct buffer *buffer, size_t size, uint32_t number)
{
    put_number(buffer->data + buffer->size, size, number);
    buffer->size += size;
}

/* Returns what follows the response's header. */
static struct bytes send_command(struct buffer *command, bool may_fail)
{
    uint32_t size = 0;

    put_number(command->data + SIZE_OFFSET, 4, (uint32_t)command->size);
    require(REAL(TPMLIB_Process)(&response, &size, &response_capacity, command->data,
                                 (uint32_t)command->size) == TPM_SUCCESS);
    struct bytes reply = {response, size};
    if (wire_code(reply) && !may_fail) {
        char name[NAME_SIZE];

        wire_command_name(true, (struct bytes){command->data, command->size}, name);
        refuse("cannot set up the new TPM: libtpms answered %s with %#x", name,
               (unsigned)wire_code(reply));
    }
    take(&reply, HEADER_SIZE);
    return reply;
}

/* A TPMT_PUBLIC ends with the modulus, or with two coordinates that each follow their size. */
static void copy_key(struct bytes public, uint8_t *place, size_t size)
{
    size_t parts = number_at(public, 0, 2) == ALG_ECC ? 2 : 1;

    take(&public, public.size - size - 2 * parts);
    for (size_t i = 0; i < parts; i++) {
        struct bytes part = take_sized(&public, 2);

        require(part.size == size / parts);
        place = mempcpy(place, part.data, part.size);
    }
}

/* A certificate is a sequence that starts with the signed part, and ends with the signature. */
static void sign(struct buffer *certificate, const struct buffer *ca_key)
{
    struct bytes whole = {certificate->data, certificate->size};
    size_t end = SEQUENCE_HEAD_SIZE + number_at(whole, 2, 2);
    size_t signed_size = SEQUENCE_HEAD_SIZE + number_at(whole, SEQUENCE_HEAD_SIZE + 2, 2);
    const uint8_t *der = ca_key->data;
    EVP_PKEY *key = d2i_PrivateKey(EVP_PKEY_EC, NULL, &der, (long)ca_key->size);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    uint8_t signature[2 * SIGNATURE_SIZE];

    require(key && context && signed_size + SIGNATURE_SIZE < end && end <= whole.size);
    for (size_t size = 0; size != SIGNATURE_SIZE;) {
        size = sizeof signature;
        require(EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) == 1 &&
                EVP_DigestSign(context, signature, &size, whole.data + SEQUENCE_HEAD_SIZE,
                               signed_size) == 1);
    }
    memcpy(certificate->data + end - SIGNATURE_SIZE, signature, SIGNATURE_SIZE);
    EVP_MD_CTX_free(context);
    EVP_PKEY_free(key);
}

static void write_index(uint32_t index, const struct buffer *content)
{
    /* TPM2_NV_Write, by the platform, whose password is empty. */
    static const struct buffer head = {"\x80\x02\0\0\0\0\0\0\x01\x37\x40\0\0\x0c", 14};
    static const uint8_t password[] = {0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0};

    for (size_t offset = 0; offset < content->size; offset += NV_PIECE_SIZE) {
        size_t left = content->size - offset;
        size_t size = left < NV_PIECE_SIZE ? left : NV_PIECE_SIZE;
        struct buffer command = head;

        append(&command, 4, index);
        for (size_t i = 0; i < sizeof password; i++)
            append(&command, 1, password[i]);
        append(&command, 2, (uint32_t)size);
        for (size_t i = 0; i < size; i++)
            append(&command, 1, content->data[offset + i]);
        append(&command, 2, (uint32_t)offset);
        send_command(&command, false);
    }
}

static void certify(struct bytes created, char *line)
{
    struct buffer ca_key = next_bytes(&line);
    uint32_t index = next_number(&line);
    size_t serial_offset = next_number(&line);
    size_t key_offset = next_number(&line);
    size_t key_size = next_number(&line);
    struct buffer certificate = next_bytes(&line);

    require(serial_offset + SERIAL_SIZE <= key_offset && key_offset + key_size <= certificate.size);
    require(RAND_bytes(certificate.data + serial_offset, SERIAL_SIZE) == 1);
    take(&created, 8); /* the key's handle, and the size of the parameters */
    copy_key(take_sized(&created, 2), certificate.data + key_offset, key_size);
    sign(&certificate, &ca_key);
    write_index(index, &certificate);
}

void steps_run(char *steps)
{
    for (char *line; (line = strsep(&steps, "\n")) && *line;) {
        const char *verb = strsep(&line, " ");
        struct buffer command = next_bytes(&line);
        struct bytes reply = send_command(&command, strcmp(verb, "try") == 0);

        if (strcmp(verb, "certify") == 0)
            certify(reply, line);
        else
            require(strcmp(verb, "run") == 0 || strcmp(verb, "try") == 0);
    }
}
