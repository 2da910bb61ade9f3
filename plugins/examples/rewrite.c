// Rewrites the headers of packets that go up, or only of those that fit `match=EXPR`: `ttl=N`, and `tos=N` or `dscp=N`.
// `from=ADDR:PORT,to=ADDR:PORT` redirects UDP datagrams, and makes the replies seem to come from `from`.
// The host mends the checksums.

#include "weir.h"

#define UNSET (-1)

static struct weir_fifo queues[2];
static uint32_t limit;
static int ttl, tos, dscp, match = UNSET, rewritten;
static bool redirects;
static struct weir_address from, to;
// The guests' sockets that last wrote to `to` by its own address, and so expect replies from there.
static bool is_direct[65536];

static bool *direct(const struct weir_address *guest) {
    return &is_direct[(uint16_t)(guest->port + 40503 * (guest->ip[14] << 8 | guest->ip[15]))];
}

static void set_tos(weir_packet packet, const struct weir_info *info, uint8_t value) {
    uint8_t bytes[2];
    weir_read(packet, 0, bytes, 2);
    if (info->version == 4) {
        bytes[1] = value;
    } else {
        bytes[0] = (bytes[0] & 0xf0) | value >> 4;
        bytes[1] = (bytes[1] & 0x0f) | value << 4;
    }
    weir_write(packet, 0, bytes, 2);
}

enum end { SOURCE, DESTINATION };

static void set_end(weir_packet packet, const struct weir_info *info, enum end end,
                    const struct weir_address *address) {
    if (info->version == 4)
        weir_write(packet, 12 + 4 * end, address->ip + 12, 4);
    else
        weir_write(packet, 8 + 16 * end, address->ip, 16);
    uint8_t port[2] = {address->port >> 8, address->port & 0xff};
    weir_write(packet, info->transport + 2 * end, port, 2);
}

static bool rewrite_up(weir_packet packet, const struct weir_info *info) {
    bool may_redirect = redirects && info->protocol == WEIR_UDP;
    if (may_redirect && weir_same_address(&info->destination, &to)) *direct(&info->source) = true;
    if (match != UNSET && !weir_matches(packet, match)) return false;

    if (ttl != UNSET) weir_write(packet, info->version == 4 ? 8 : 7, &(uint8_t){ttl}, 1);
    if (tos != UNSET) set_tos(packet, info, tos);
    // The two bits of ECN stay.
    if (dscp != UNSET) set_tos(packet, info, dscp << 2 | (info->tos & 3));
    if (may_redirect && weir_same_address(&info->destination, &from)) {
        *direct(&info->source) = false;
        set_end(packet, info, DESTINATION, &to);
        return true;
    }
    return ttl != UNSET || tos != UNSET || dscp != UNSET;
}

static bool rewrite_down(weir_packet packet, const struct weir_info *info) {
    if (!redirects || info->protocol != WEIR_UDP || !weir_same_address(&info->source, &to)) return false;
    if (*direct(&info->destination)) return false;
    set_end(packet, info, SOURCE, &from);
    return true;
}

WEIR_EXPORT(start) void start(void) {
    limit = weir_setting_number("limit", 1000, 1, WEIR_FIFO_SIZE);
    ttl = weir_setting_number("ttl", UNSET, 1, 255);
    tos = weir_setting_number("tos", UNSET, 0, 255);
    dscp = weir_setting_number("dscp", UNSET, 0, 63);
    if (tos != UNSET && dscp != UNSET) weir_fail_text("tos and dscp set the same bits; give one of them");

    redirects = weir_setting_address("from", &from);
    if (redirects != weir_setting_address("to", &to))
        weir_fail_text("a redirection has two ends; give both from=ADDR:PORT and to=ADDR:PORT");
    if (weir_is_ipv4(&from) != weir_is_ipv4(&to))
        weir_fail_text("from and to differ in their IP version; give two IPv4 or two IPv6 addresses");
    if (!redirects && ttl == UNSET && tos == UNSET && dscp == UNSET)
        weir_log_text("nothing is rewritten; give ttl, tos, dscp, or from and to");

    char text[256];
    if (weir_setting_text("match", text, sizeof text)) match = weir_classifier_text(text);
    rewritten = weir_counter_text("rewritten");
}

WEIR_EXPORT(enqueue) void enqueue(weir_packet packet, int direction) {
    if (queues[direction].length >= limit) {
        weir_drop(packet);
        return;
    }
    struct weir_info info;
    weir_describe(packet, &info);
    if (direction == WEIR_UP ? rewrite_up(packet, &info) : rewrite_down(packet, &info)) weir_count(rewritten, 1);
    weir_fifo_push(&queues[direction], packet);
}

WEIR_EXPORT(dequeue) weir_packet dequeue(int direction) { return weir_fifo_pop(&queues[direction]); }
