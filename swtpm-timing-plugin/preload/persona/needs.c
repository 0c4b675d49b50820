/*
 * Reads the parameters of a guest's command, with one function for each type in part 2 of the
 * specification. Only sizes and the numbers of known algorithms are kept.
 */
#include "persona/needs.h"

#include "common/tpm2.h"
#include "meter/algorithms.h"

#define MAX_PARAMETERS 5
#define MAX_HANDLES 3
#define MAX_SESSIONS 3
#define MIN_SESSION_SIZE 9
#define SHA256_SIZE 32
#define SHA384_SIZE 48
#define SHA512_SIZE 64

struct reader {
    struct bytes rest;
    struct needs *needs;
    unsigned parameter; /* counted from 1 */
    bool is_encrypted;  /* the contents of the first parameter */
    bool has_ended;
};

static struct bytes bytes(struct reader *in, size_t size)
{
    in->has_ended |= size > in->rest.size;
    return take(&in->rest, size);
}

static uint32_t number(struct reader *in, size_t size)
{
    return number_at(bytes(in, size), 0, size);
}

static uint32_t sized(struct reader *in)
{
    return (uint32_t)bytes(in, number(in, 2)).size;
}

static void add(struct reader *in, enum kind kind, uint32_t id, uint32_t size, uint16_t rc)
{
    struct needs *needs = in->needs;

    if (in->has_ended || needs->count == MAX_NEEDS)
        return;
    if (!(rc & TPM2_RC_S))
        rc = (uint16_t)(rc + TPM2_RC_P + in->parameter * TPM2_RC_1);
    for (struct need *old = needs->list; old < needs->list + needs->count; old++) {
        if (old->kind == kind && old->id == id && !old->is_evident) {
            if (size > old->size)
                *old = (struct need){kind, id, size, rc, false};
            return;
        }
    }
    needs->list[needs->count++] = (struct need){kind, id, size, rc, false};
}

static void add_size(struct reader *in, uint32_t limit, uint32_t size)
{
    if (size)
        add(in, KIND_LIMIT, limit, size, TPM2_RC_SIZE);
}

/* Every chip has SHA-256. A longer value is rounded up to a hash's size: it may be a password. */
static void add_digest_size(struct reader *in, uint32_t size, uint16_t rc)
{
    if (size > SHA256_SIZE)
        add(in, KIND_LIMIT, TPM2_PT_MAX_DIGEST, size > SHA384_SIZE ? SHA512_SIZE : SHA384_SIZE, rc);
}

static uint32_t algorithm(struct reader *in, uint16_t rc)
{
    uint32_t id = number(in, 2);

    in->has_ended |= !algorithm_name(id);
    if (id != TPM2_ALG_NULL)
        add(in, KIND_ALGORITHM, id, 0, rc);
    return id;
}

/* Reads a structure that has its size in front. */
static void inside(struct reader *in, void (*read)(struct reader *))
{
    struct reader inner = *in;

    inner.rest = bytes(in, number(in, 2));
    if (in->has_ended || (in->parameter == 1 && in->is_encrypted))
        return;
    read(&inner);
    in->has_ended = inner.has_ended;
}

static void byte(struct reader *in)
{
    bytes(in, 1);
}

static void word(struct reader *in)
{
    bytes(in, 4);
}

static void blob(struct reader *in)
{
    sized(in);
}

static void digest(struct reader *in)
{
    add_digest_size(in, sized(in), TPM2_RC_SIZE);
}

/* A TPM2B_DATA or a TPM2B_NAME has room for a digest and its algorithm's number. */
static void data(struct reader *in)
{
    uint32_t size = sized(in);

    add_digest_size(in, size > 2 ? size - 2 : 0, TPM2_RC_SIZE);
}

static void buffer(struct reader *in)
{
    add_size(in, TPM2_PT_INPUT_BUFFER, sized(in));
}

static void nv_buffer(struct reader *in)
{
    add_size(in, TPM2_PT_NV_BUFFER_MAX, sized(in));
}

static void nv_size(struct reader *in)
{
    uint32_t size = number(in, 2);

    if (size)
        add(in, KIND_LIMIT, TPM2_PT_NV_BUFFER_MAX, size, TPM2_RC_VALUE);
}

static void digests(struct reader *in)
{
    for (uint32_t count = number(in, 4); count > 0 && !in->has_ended; count--)
        digest(in);
}

static void command_code(struct reader *in)
{
    uint32_t code = number(in, 4);

    in->has_ended |= code > TPM2_CC_LAST;
    add(in, KIND_COMMAND, code, 0, TPM2_RC_POLICY_CC);
}

static void hash(struct reader *in)
{
    algorithm(in, TPM2_RC_HASH);
}

static void mode(struct reader *in)
{
    algorithm(in, TPM2_RC_MODE);
}

static void key_exchange(struct reader *in)
{
    algorithm(in, TPM2_RC_SCHEME);
}

static void curve(struct reader *in)
{
    uint32_t id = number(in, 2);

    in->has_ended |= !curve_name(id);
    add(in, KIND_CURVE, id, 0, TPM2_RC_CURVE);
}

static void key_size(struct reader *in, uint32_t type)
{
    uint32_t bits = number(in, 2);

    add(in, KIND_KEY_SIZE, KEY_SIZE(type, bits), 0, TPM2_RC_VALUE);
}

static void symmetric(struct reader *in)
{
    uint32_t cipher = algorithm(in, TPM2_RC_SYMMETRIC);

    if (cipher == TPM2_ALG_XOR) {
        hash(in);
    } else if (cipher != TPM2_ALG_NULL) {
        key_size(in, cipher);
        mode(in);
    }
}

/* All kinds of scheme are alike: an algorithm, and for nearly every algorithm a hash. */
static uint32_t with_hash(struct reader *in, uint16_t rc)
{
    uint32_t id = algorithm(in, rc);

    if (id != TPM2_ALG_NULL && id != TPM2_ALG_RSAES)
        hash(in);
    return id;
}

static void scheme(struct reader *in)
{
    if (with_hash(in, TPM2_RC_SCHEME) == TPM2_ALG_ECDAA)
        bytes(in, 2); /* count */
}

static void rsa_scheme(struct reader *in)
{
    with_hash(in, TPM2_RC_VALUE);
}

static void kdf(struct reader *in)
{
    with_hash(in, TPM2_RC_KDF);
}

/* Only the front is read, so it must be the last parameter. */
static void signature(struct reader *in)
{
    with_hash(in, TPM2_RC_SCHEME);
}

static void parameters_of(struct reader *in, uint32_t type)
{
    if (type == TPM2_ALG_KEYEDHASH) {
        if (with_hash(in, TPM2_RC_VALUE) == TPM2_ALG_XOR)
            algorithm(in, TPM2_RC_KDF);
        return;
    }
    symmetric(in);
    if (type == TPM2_ALG_RSA) {
        rsa_scheme(in);
        key_size(in, type);
    } else if (type == TPM2_ALG_ECC) {
        scheme(in);
        curve(in);
        kdf(in);
    }
}

static void public_parameters(struct reader *in)
{
    parameters_of(in, algorithm(in, TPM2_RC_TYPE));
}

static void public_area(struct reader *in)
{
    uint32_t type = algorithm(in, TPM2_RC_TYPE);

    hash(in);   /* nameAlg */
    word(in);   /* objectAttributes */
    digest(in); /* authPolicy */
    parameters_of(in, type);
}

static void public(struct reader *in)
{
    inside(in, public_area);
}

static void sensitive(struct reader *in)
{
    inside(in, digest); /* userAuth */
}

static void nv_public_area(struct reader *in)
{
    word(in); /* nvIndex */
    hash(in); /* nameAlg */
    uint32_t attributes = number(in, 4);
    digest(in); /* authPolicy */
    uint32_t size = number(in, 2);
    add_size(in, TPM2_PT_NV_INDEX_MAX, size);
    if (attributes & TPMA_NV_WRITEALL)
        add_size(in, TPM2_PT_NV_BUFFER_MAX, size);
}

static void nv_public(struct reader *in)
{
    inside(in, nv_public_area);
}

static void pcr_selection(struct reader *in)
{
    for (uint32_t count = number(in, 4); count > 0 && !in->has_ended; count--) {
        uint32_t bank = algorithm(in, TPM2_RC_HASH);
        struct bytes selected = bytes(in, number(in, 1));

        while (selected.size) {
            if (take_number(&selected, 1))
                add(in, KIND_PCR_BANK, bank, 0, TPM2_RC_HASH);
        }
    }
}

static void digest_list(struct reader *in)
{
    for (uint32_t count = number(in, 4); count > 0 && !in->has_ended; count--) {
        size_t size = digest_size(algorithm(in, TPM2_RC_HASH));

        in->has_ended |= size == 0;
        bytes(in, size);
    }
}

static void algorithm_list(struct reader *in)
{
    for (uint32_t count = number(in, 4); count > 0 && !in->has_ended; count--)
        algorithm(in, TPM2_RC_VALUE);
}

/* From part 3, as far as the last parameter that can need something. */
static const struct layout {
    uint32_t code;
    unsigned handles;
    void (*parameters[MAX_PARAMETERS])(struct reader *);
} layouts[] = {
    {0x129, 1, {digest}},                                  /* HierarchyChangeAuth */
    {0x12a, 1, {digest, nv_public}},                       /* NV_DefineSpace */
    {0x12b, 1, {pcr_selection}},                           /* PCR_Allocate */
    {0x12c, 1, {digest, hash}},                            /* PCR_SetAuthPolicy */
    {0x12e, 1, {digest, hash}},                            /* SetPrimaryPolicy */
    {0x131, 1, {sensitive, public, data, pcr_selection}},  /* CreatePrimary */
    {0x133, 2, {data, scheme}},                            /* GetCommandAuditDigest */
    {0x136, 2, {nv_buffer}},                               /* NV_Extend */
    {0x137, 2, {nv_buffer}},                               /* NV_Write */
    {0x13b, 1, {digest}},                                  /* NV_ChangeAuth */
    {0x13c, 1, {NULL}},                                    /* PCR_Event */
    {0x13e, 1, {buffer}},                                  /* SequenceComplete */
    {0x140, 1, {hash}},                                    /* SetCommandCodeAuditStatus */
    {0x142, 0, {algorithm_list}},                          /* IncrementalSelfTest */
    {0x148, 2, {data, scheme}},                            /* Certify */
    {0x149, 3, {digest}},                                  /* PolicyNV */
    {0x14a, 2, {data, digest, scheme}},                    /* CertifyCreation */
    {0x14b, 2, {data, symmetric}},                         /* Duplicate */
    {0x14c, 2, {data, scheme}},                            /* GetTime */
    {0x14d, 3, {data, scheme}},                            /* GetSessionAuditDigest */
    {0x14e, 2, {nv_size}},                                 /* NV_Read */
    {0x150, 2, {digest}},                                  /* ObjectChangeAuth */
    {0x151, 2, {digest, digest, digest}},                  /* PolicySecret */
    {0x153, 1, {sensitive, public, data, pcr_selection}},  /* Create */
    {0x155, 1, {buffer, hash}},                            /* HMAC */
    {0x156, 1, {data, public, blob, blob, symmetric}},     /* Import */
    {0x157, 1, {blob, public}},                            /* Load */
    {0x158, 1, {data, scheme, pcr_selection}},             /* Quote */
    {0x159, 1, {blob, rsa_scheme, data}},                  /* RSA_Decrypt */
    {0x15b, 1, {digest, hash}},                            /* HMAC_Start */
    {0x15c, 1, {buffer}},                                  /* SequenceUpdate */
    {0x15d, 1, {digest, scheme}},                          /* Sign */
    {0x160, 2, {digest, digest, digest, word, signature}}, /* PolicySigned */
    {0x164, 1, {byte, mode, blob, buffer}},                /* EncryptDecrypt */
    {0x167, 0, {blob, public}},                            /* LoadExternal */
    {0x168, 1, {digest, data}},                            /* MakeCredential */
    {0x16a, 1, {digest, digest, data}},                    /* PolicyAuthorize */
    {0x16c, 1, {command_code}},                            /* PolicyCommandCode */
    {0x16d, 1, {digest}},                                  /* PolicyCounterTimer */
    {0x16e, 1, {digest}},                                  /* PolicyCpHash */
    {0x170, 1, {digest}},                                  /* PolicyNameHash */
    {0x171, 1, {digests}},                                 /* PolicyOR */
    {0x172, 1, {blob, digest, digest, data}},              /* PolicyTicket */
    {0x174, 1, {blob, rsa_scheme, data}},                  /* RSA_Encrypt */
    {0x176, 2, {digest, blob, byte, symmetric, hash}},     /* StartAuthSession */
    {0x177, 1, {digest, signature}},                       /* VerifySignature */
    {0x178, 0, {curve}},                                   /* ECC_Parameters */
    {0x17d, 0, {buffer, hash}},                            /* Hash */
    {0x17e, 0, {pcr_selection}},                           /* PCR_Read */
    {0x17f, 1, {digest, pcr_selection}},                   /* PolicyPCR */
    {0x182, 1, {digest_list}},                             /* PCR_Extend */
    {0x183, 1, {digest}},                                  /* PCR_SetAuthValue */
    {0x184, 3, {data, scheme, nv_size}},                   /* NV_Certify */
    {0x185, 2, {buffer}},                                  /* EventSequenceComplete */
    {0x186, 0, {digest, hash}},                            /* HashSequenceStart */
    {0x188, 1, {data, data}},                              /* PolicyDuplicationSelect */
    {0x18a, 0, {public_parameters}},                       /* TestParms */
    {0x18d, 1, {blob, blob, key_exchange}},                /* ZGen_2Phase */
    {0x18e, 0, {curve}},                                   /* EC_Ephemeral */
    {0x190, 1, {digest}},                                  /* PolicyTemplate */
    {0x191, 1, {sensitive, public}},                       /* CreateLoaded */
    {0x193, 1, {buffer, byte, mode}},                      /* EncryptDecrypt2 */
    {0x197, 2, {data, scheme, buffer}},                    /* CertifyX509 */
    {0x199, 1, {buffer, kdf}},                             /* ECC_Encrypt */
    {0x19a, 1, {blob, buffer, digest, kdf}},               /* ECC_Decrypt */
};

static void sessions(struct reader *in)
{
    struct bytes area = bytes(in, number(in, 4));

    in->needs->sessions = area;
    in->needs->has_hmac = false;
    for (unsigned place = 1; area.size && place <= MAX_SESSIONS; place++) {
        uint16_t too_long = (uint16_t)(TPM2_RC_SIZE + TPM2_RC_S + place * TPM2_RC_1);
        bool is_password = take_number(&area, 4) == TPM2_RS_PW;

        add_digest_size(in, (uint32_t)take_sized(&area, 2).size, too_long); /* nonce */
        uint32_t attributes = take_number(&area, 1);
        add_digest_size(in, (uint32_t)take_sized(&area, 2).size, too_long); /* hmac */
        in->is_encrypted |= (attributes & TPMA_SESSION_DECRYPT) != 0;
        in->needs->is_audited |= (attributes & TPMA_SESSION_AUDIT) != 0;
        in->needs->has_hmac |= !is_password;
    }
}

/* Without a layout, the handles end where a whole area of sessions begins. */
static unsigned count_handles(struct bytes body)
{
    for (unsigned count = 0; count < MAX_HANDLES; count++, take(&body, 4)) {
        struct bytes rest = body;
        struct bytes area = take_sized(&rest, 4);
        uint32_t type = number_at(area, 0, 1);

        if (area.size >= MIN_SESSION_SIZE &&
            (type == TPM2_HT_HMAC_SESSION || type == TPM2_HT_POLICY_SESSION ||
             number_at(area, 0, 4) == TPM2_RS_PW))
            return count;
    }
    return MAX_HANDLES;
}

static void read_body(struct reader *in, uint32_t code, bool has_sessions)
{
    const struct layout *layout = layouts;
    const struct layout *end = layouts + sizeof layouts / sizeof layouts[0];

    while (layout < end && layout->code != code)
        layout++;
    if (layout == end && !has_sessions)
        return;
    bytes(in, 4 * (size_t)(layout < end ? layout->handles : count_handles(in->rest)));
    if (has_sessions)
        sessions(in);
    if (layout == end)
        return;
    in->needs->parameters = in->rest;
    while (in->parameter < MAX_PARAMETERS && layout->parameters[in->parameter])
        layout->parameters[in->parameter++](in);
}

void needs_read(struct bytes request, struct needs *needs)
{
    struct reader in = {.rest = request, .needs = needs};
    uint32_t tag = number(&in, 2);
    uint32_t size = number(&in, 4);
    uint32_t code = number(&in, 4);

    needs->count = 0;
    needs->is_audited = false;
    needs->sessions = needs->parameters = (struct bytes){NULL, 0};
    needs->has_hmac = tag == TPM2_ST_SESSIONS;
    if (in.has_ended || size != request.size ||
        (tag != TPM2_ST_SESSIONS && tag != TPM2_ST_NO_SESSIONS))
        return;
    /* A saved context is libtpms's, and larger than the chip's own would be. */
    if (code != TPM2_CC_CONTEXT_LOAD)
        needs->list[needs->count++] =
            (struct need){KIND_LIMIT, TPM2_PT_MAX_COMMAND_SIZE, size, TPM2_RC_COMMAND_SIZE, true};
    needs->list[needs->count++] = (struct need){KIND_COMMAND, code, 0, TPM2_RC_COMMAND_CODE, true};
    read_body(&in, code, tag == TPM2_ST_SESSIONS);
}

const struct need *needs_first_unmet(const struct needs *needs, const struct persona *persona)
{
    const struct need *long_digest = NULL;

    for (const struct need *need = needs->list; need < needs->list + needs->count; need++) {
        bool is_limit = need->kind == KIND_LIMIT;

        if (is_limit ? need->size <= persona_limit(persona, need->id)
                     : persona_allows(persona, need->kind, need->id))
            continue;
        if (!is_limit || need->id != TPM2_PT_MAX_DIGEST || need->rc & TPM2_RC_S)
            return need;
        long_digest = need; /* If a later parameter names its hash, that is the better answer. */
    }
    return long_digest;
}
