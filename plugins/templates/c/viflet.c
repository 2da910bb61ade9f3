// A plain queue for each direction, which drops what comes when it holds `limit` packets.

#define WEIR_FIFO_SIZE 32768
#include "weir.h"

static struct weir_fifo queues[2];
static uint32_t limit;

WEIR_EXPORT(start) void start(void) { limit = weir_setting_number("limit", 1000, 1, 32767); }

WEIR_EXPORT(enqueue) void enqueue(weir_packet packet, int direction) {
    if (queues[direction].length < limit)
        weir_fifo_push(&queues[direction], packet);
    else
        weir_drop(packet);
}

WEIR_EXPORT(dequeue) weir_packet dequeue(int direction) { return weir_fifo_pop(&queues[direction]); }
