#include "persona/persona.h"

#include <stdio.h>

#include "common/tpm2.h"
#include "meter/algorithms.h"
#include "meter/commands.h"

const char *const kind_names[KIND_COUNT] = {
    "commands", "algorithms", "curves", "key_sizes", "pcr_banks", "limits",
};

static bool list_allows(const struct list *list, uint32_t id)
{
    for (size_t i = 0; i < list->count; i++) {
        if (list->ids[i] == id)
            return list->only;
    }
    return !list->only;
}

bool persona_allows(const struct persona *persona, enum kind kind, uint32_t id)
{
    if (kind == KIND_PCR_BANK && !list_allows(&persona->lists[KIND_ALGORITHM], id))
        return false;
    return list_allows(&persona->lists[kind], id);
}

uint32_t persona_property(const struct persona *persona, uint32_t id, uint32_t stock)
{
    for (size_t i = 0; i < persona->property_count; i++) {
        const struct property *chips = &persona->properties[i];

        /* A TPM reports 0 where it has no fixed limit. */
        bool is_lower = chips->value != 0 && (stock == 0 || chips->value < stock);
        if (chips->id == id && (!chips->is_limit || is_lower))
            return chips->value;
    }
    return stock;
}

uint32_t persona_limit(const struct persona *persona, uint32_t id)
{
    return persona_property(persona, id, UINT32_MAX);
}

static const char *limit_name(uint32_t id)
{
    switch (id) {
    case TPM2_PT_INPUT_BUFFER:
        return "input_buffer";
    case TPM2_PT_NV_INDEX_MAX:
        return "nv_index_max";
    case TPM2_PT_MAX_COMMAND_SIZE:
        return "max_command_size";
    case TPM2_PT_MAX_DIGEST:
        return "max_digest";
    case TPM2_PT_NV_BUFFER_MAX:
        return "nv_buffer_max";
    case TPM2_PT_CONTEXT_GAP_MAX:
        return "context_gap_max";
    case ROOM_PERSISTENT_KEYS:
        return "persistent_keys";
    case ROOM_COUNTERS:
        return "counters";
    case ROOM_NV_BYTES:
        return "nv_bytes";
    default:
        return NULL;
    }
}

void ability_name(enum kind kind, uint32_t id, char name[NAME_SIZE])
{
    const char *known = kind == KIND_CURVE      ? curve_name(id)
                        : kind == KIND_LIMIT    ? limit_name(id)
                        : kind == KIND_KEY_SIZE ? algorithm_name(id >> 16)
                                                : algorithm_name(id);

    if (kind == KIND_COMMAND)
        command_name(true, id, name);
    else if (!known)
        (void)snprintf(name, NAME_SIZE, "0x%04x", (unsigned)id);
    else if (kind == KIND_KEY_SIZE)
        (void)snprintf(name, NAME_SIZE, "%s%u", known, (unsigned)id & 0xffff);
    else
        (void)snprintf(name, NAME_SIZE, "%s", known);
}
