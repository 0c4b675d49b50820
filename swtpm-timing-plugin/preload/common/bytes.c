#include "common/bytes.h"

struct bytes take(struct bytes *from, size_t size)
{
    struct bytes taken = {from->data, size};

    if (size > from->size) {
        from->size = 0;
        taken.size = 0;
    } else if (size) {
        from->data += size;
        from->size -= size;
    }
    return taken;
}

uint32_t take_number(struct bytes *from, size_t size)
{
    struct bytes digits = take(from, size);
    uint32_t value = 0;

    for (size_t i = 0; i < digits.size; i++)
        value = value << 8 | digits.data[i];
    return value;
}

struct bytes take_sized(struct bytes *from, size_t size_of_size)
{
    return take(from, take_number(from, size_of_size));
}

uint32_t number_at(struct bytes message, size_t offset, size_t size)
{
    take(&message, offset);
    return take_number(&message, size);
}

void put_number(uint8_t *place, size_t size, uint32_t value)
{
    for (; size > 0; value >>= 8)
        place[--size] = (uint8_t)value;
}
