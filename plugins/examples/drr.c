// Deficit round robin: flows take turns, of `quantum` bytes each. When a direction holds `limit` packets, its longest
// queue loses its oldest. Flows whose hashes collide share a queue.

#include "weir.h"

#define FLOWS 1024
#define MOST_PACKETS 32767

struct slot {
    weir_packet packet;
    uint32_t size;
    struct slot *next;
};

struct flow {
    struct slot *first, *last;
    uint32_t bytes, deficit;
    bool in_round;
    struct flow *next;
};

static struct round {
    struct flow flows[FLOWS];
    // Every flow that has packets is in this list, and it is the first one's turn.
    struct flow *first, *last;
    uint32_t held;
} rounds[2];

// A direction holds one more than its limit while it chooses what to drop.
static struct slot slots[2 * MOST_PACKETS + 1], *spare;
static uint32_t slots_used, quantum, limit;
static int dropped;

static void join(struct round *round, struct flow *flow) {
    flow->next = NULL;
    flow->in_round = true;
    flow->deficit += quantum;
    *(round->first ? &round->last->next : &round->first) = flow;
    round->last = flow;
}

static void push(struct round *round, struct flow *flow, weir_packet packet, uint32_t size) {
    struct slot *slot = spare ? spare : &slots[slots_used++];
    spare = slot->next;
    *slot = (struct slot){packet, size, NULL};
    *(flow->first ? &flow->last->next : &flow->first) = slot;
    flow->last = slot;
    flow->bytes += size;
    round->held++;
}

static weir_packet pop(struct round *round, struct flow *flow) {
    struct slot *slot = flow->first;
    flow->first = slot->next;
    flow->bytes -= slot->size;
    round->held--;
    slot->next = spare;
    spare = slot;
    return slot->packet;
}

WEIR_EXPORT(start) void start(void) {
    // With a smaller quantum, the rounds until a large datagram fits could outlast a call.
    quantum = weir_setting_number("quantum", 1500, 256, 1000000);
    limit = weir_setting_number("limit", 1000, 1, MOST_PACKETS);
    dropped = weir_counter_text("dropped");
}

WEIR_EXPORT(enqueue) void enqueue(weir_packet packet, int direction) {
    struct weir_info info;
    weir_describe(packet, &info);
    struct round *round = &rounds[direction];
    struct flow *flow = &round->flows[info.hash % FLOWS];
    push(round, flow, packet, info.size);
    if (!flow->in_round) join(round, flow);
    if (round->held <= limit) return;

    struct flow *longest = flow;
    for (struct flow *other = round->first; other; other = other->next)
        if (other->bytes > longest->bytes) longest = other;
    weir_drop(pop(round, longest));
    weir_count(dropped, 1);
}

WEIR_EXPORT(dequeue) weir_packet dequeue(int direction) {
    struct round *round = &rounds[direction];
    for (struct flow *flow; (flow = round->first);) {
        if (flow->first && flow->first->size <= flow->deficit) {
            flow->deficit -= flow->first->size;
            return pop(round, flow);
        }
        round->first = flow->next;
        if (flow->first) {
            join(round, flow);
        } else {
            // An idle flow saves nothing up.
            flow->in_round = false;
            flow->deficit = 0;
        }
    }
    return 0;
}
