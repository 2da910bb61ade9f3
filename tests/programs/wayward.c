// A plug-in that is a plain queue or an echo until a packet's payload starts with "go". Then it does what `does=` says.

#include "weir.h"

static struct weir_fifo queues[2];
static char deed[32];
static struct weir_address other;
static bool holding;
static int seen;
static volatile uint32_t sink;

static bool does(const char *name) {
    const char *at = deed;
    while (*at && *at == *name) at++, name++;
    return *at == *name;
}

static void spin(uint32_t rounds) {
    for (uint32_t round = 0; round < rounds; round++) sink += round;
}

__attribute__((noinline)) static void descend(void) {
    if (++sink) descend();
    sink++;
}

static bool says_go(weir_packet packet, const struct weir_info *info) {
    char start[2] = {0};
    weir_read(packet, info->payload, start, 2);
    return start[0] == 'g' && start[1] == 'o';
}

// `end` is 0 for the source and 1 for the destination.
static void readdress(weir_packet packet, const struct weir_info *info, int end) {
    uint8_t port[2] = {other.port >> 8, other.port & 255};
    if (info->version == 4) weir_write(packet, 12 + 4 * end, other.ip + 12, 4);
    else weir_write(packet, 8 + 16 * end, other.ip, 16);
    weir_write(packet, info->transport + 2 * end, port, 2);
}

static void misbehave(weir_packet packet) {
    if (does("trap")) __builtin_trap();
    if (does("loop")) for (;;) sink++;
    if (does("recurse")) descend();
    if (does("grow")) for (;;) __builtin_wasm_memory_grow(0, 16);
    if (does("stray")) sink = *(volatile uint32_t *)0xfffffff0;
    if (does("overrun")) weir_read(packet, 0, (void *)0xfffffff0, 100);
    if (does("breed")) for (;;) weir_copy(packet);
    if (does("churn")) for (;;) weir_drop(weir_copy(packet));
    if (does("guess")) weir_size(packet + 1);
    if (does("escape")) weir_connect(&other);
    if (does("burn")) weir_set_timer(0, 1);
    if (does("shout")) for (int line = 0; line < 1000; line++) weir_log_text("one\ntwo \x1b[2J");
    holding |= does("hoard");
}

WEIR_EXPORT(start) void start(void) {
    weir_setting_text("does", deed, sizeof deed);
    weir_setting_address("other", &other);
    seen = weir_counter_text("seen");
    if (does("never")) for (;;) sink++;
}

WEIR_EXPORT(timer) void timer(int id) {
    if (id == 1) holding = false;
    if (id != 0) return;
    spin(500000);
    weir_set_timer(0, 1);
}

WEIR_EXPORT(enqueue) void enqueue(weir_packet packet, int direction) {
    struct weir_info info;
    weir_describe(packet, &info);
    weir_count(seen, 1);
    if (says_go(packet, &info)) {
        if (does("forge")) readdress(packet, &info, 0);
        if (does("redirect")) readdress(packet, &info, 1);
        if (does("capitalise")) weir_write(packet, info.payload, "GO", 2);
        if (does("multiply")) for (int copies = 0; copies < 99; copies++) weir_fifo_push(&queues[direction], weir_copy(packet));
        if (does("answer")) {
            weir_packet answer = weir_answer(packet, 2);
            weir_write(answer, weir_size(answer) - 2, "no", 2);
            weir_fifo_push(&queues[!direction], answer);
        }
        if (does("delay")) holding = true, weir_set_timer(1, weir_now() + 300 * WEIR_MILLISECOND);
        misbehave(packet);
    }
    if (!weir_fifo_push(&queues[direction], packet)) weir_drop(packet);
}

WEIR_EXPORT(dequeue) weir_packet dequeue(int direction) { return holding ? 0 : weir_fifo_pop(&queues[direction]); }

WEIR_EXPORT(receive) void receive(weir_packet packet, weir_connection connection) {
    struct weir_info info;
    weir_describe(packet, &info);
    weir_count(seen, 1);
    (void)connection;
    if (says_go(packet, &info)) {
        if ((does("ponder") || does("swarm")) && weir_defer(packet)) return;
        if (does("redirect")) return weir_send_to(packet, &other);
        misbehave(packet);
    }
    weir_send(packet);
}

// "go!" never ends.
WEIR_EXPORT(work) void work(weir_packet packet) {
    if (does("swarm")) {
        for (int copies = 0; copies < 200; copies++) weir_defer(weir_copy(packet));
        return;
    }
    char mark = 0;
    weir_read(packet, 2, &mark, 1);
    do spin(20000000);
    while (mark == '!');
    weir_count(seen, 100);
    weir_defer(packet);
}

WEIR_EXPORT(resume) void resume(weir_packet packet, weir_connection connection) {
    (void)connection;
    if (does("swarm")) {
        spin(20000);
        if (!weir_defer(packet)) weir_drop(packet);
        return;
    }
    weir_write(packet, 0, "GO", 2);
    weir_send(packet);
}
