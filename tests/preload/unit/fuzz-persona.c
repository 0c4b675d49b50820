/* A guest's request under a persona. The input's second half plays libtpms's response. */
#include <stdlib.h>
#include <string.h>

#include "common/tpm2.h"
#include "fuzz.h"
#include "persona/answers.h"
#include "persona/room.h"
#include "record/subject.h"

static const struct persona persona = {
    .is_on = true,
    .lists = {[KIND_COMMAND] = {false, 1, {TPM2_CC_CREATE_LOADED}},
              [KIND_ALGORITHM] = {true, 4, {TPM2_ALG_RSA, 0x06, 0x0b, TPM2_ALG_ECC}},
              [KIND_CURVE] = {true, 1, {3}},
              [KIND_LIMIT] = {false, 1, {TPM2_PT_NV_BUFFER_MAX}}},
    .property_count = 4,
    .properties = {{TPM2_PT_MAX_DIGEST, 32, true},
                   {TPM2_PT_NV_BUFFER_MAX, 16, true},
                   {ROOM_COUNTERS, 2, true},
                   {QUIRK_PROPERTIES_RUN_ON, 1, false}},
};

struct bytes libtpms_response;

void fuzz_persona(struct bytes input)
{
    size_t size = take_number(&input, 1);
    struct bytes given = take(&input, size);
    uint8_t *request = memcpy(malloc(given.size + 1), given.data, given.size);
    static struct needs needs;
    char name[NAME_SIZE];

    if (given.size >= CODE_OFFSET) /* or nearly every input would end at the header */
        put_number(request + SIZE_OFFSET, 4, (uint32_t)given.size);
    needs_read((struct bytes){request, given.size}, &needs);
    libtpms_response = input;
    room_add_needs((struct bytes){request, given.size}, &needs);
    require(needs.count < MAX_NEEDS);
    for (size_t i = 0; i < needs.count; i++) {
        ability_name(needs.list[i].kind, needs.list[i].id, name);
        require(strspn(name, WORD_CHARACTERS) == strlen(name) && needs.list[i].rc != 0);
    }

    unsigned char *response = NULL;
    uint32_t response_size = 0;
    uint32_t capacity = 0;
    struct exchange exchange = {{request, given.size}, &response, &response_size, &capacity, 0, 0};
    if (!needs_first_unmet(&needs, &persona))
        answer_as(&persona, &needs, &exchange);
    room_note(exchange.request, input);
    require(subject_of(exchange.request, input, &needs).pcr + 1 <= 24);
    libtpms_response.data = NULL;
    require(response_size <= 2 * input.size);
    free(response);
    free(request);
}
