// Answers with what it gets, as a UDP, TCP or packet service. As a packet service it answers the guests' datagrams and
// pings in place of their destination, and lets all else pass.

#include "weir.h"

static bool is_for_us(weir_packet packet, const struct weir_info *info) {
    // A packet that the host cannot read has no version.
    bool is_port_service = info->version && !info->transport;
    if (is_port_service) return true;
    if (info->direction != WEIR_UP) return false;
    if (info->protocol == WEIR_UDP) return true;
    uint8_t type = 0;
    weir_read(packet, info->transport, &type, 1);
    return (info->protocol == WEIR_ICMP && type == 8) || (info->protocol == WEIR_ICMPV6 && type == 128);
}

WEIR_EXPORT(receive) void receive(weir_packet packet, weir_connection connection) {
    static uint8_t payload[65536];
    (void)connection;
    struct weir_info info;
    weir_describe(packet, &info);
    if (!is_for_us(packet, &info)) {
        weir_send(packet);
        return;
    }
    size_t size = weir_read(packet, info.payload, payload, sizeof payload);
    weir_packet answer = weir_answer(packet, size);
    weir_write(answer, weir_size(answer) - size, payload, size);
    weir_send(answer);
    weir_drop(packet);
}
