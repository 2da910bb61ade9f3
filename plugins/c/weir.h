// Netweir's plug-in interface, version 1, for C. It needs no C library:
//
//     clang --target=wasm32 -O2 -nostdlib -Wl,--no-entry -o viflet.wasm viflet.c
//
// The imports come first; docs/plugin-interface.md is their reference. The conveniences after them cost nothing
// unless they are used.
//
// SPDX-License-Identifier: MIT OR Apache-2.0

#ifndef WEIR_H
#define WEIR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Goes before a function that the host calls:
//
//     any       void start(void)
//               void timer(int id)
//     viflet    void enqueue(weir_packet packet, int direction)
//               weir_packet dequeue(int direction)
//     service   void receive(weir_packet packet, weir_connection connection)
//               void event(weir_connection connection, int kind)
//               void work(weir_packet packet)
//               void resume(weir_packet packet, weir_connection connection)
#define WEIR_EXPORT(name) __attribute__((export_name(#name)))
#define WEIR_IMPORT(name) __attribute__((import_module("weir"), import_name(#name)))

WEIR_EXPORT(weir_interface_1) __attribute__((weak)) void weir_interface_1(void) {}

// Both are zero for "none".
typedef uint32_t weir_packet;
typedef uint32_t weir_connection;

enum { WEIR_UP, WEIR_DOWN };
enum { WEIR_ACCEPTED = 1, WEIR_CONNECTED, WEIR_ENDED, WEIR_DRAINED, WEIR_CLOSED, WEIR_FAILED };
enum { WEIR_ICMP = 1, WEIR_TCP = 6, WEIR_UDP = 17, WEIR_ICMPV6 = 58 };

#define WEIR_MICROSECOND UINT64_C(1000)
#define WEIR_MILLISECOND UINT64_C(1000000)
#define WEIR_SECOND UINT64_C(1000000000)

struct weir_address {
    uint8_t ip[16]; // IPv4 is ::ffff:a.b.c.d
    uint16_t port;  // a plain number, not in network order
    uint16_t zero;
};

struct weir_info {
    struct weir_address source, destination;
    uint64_t time; // when it came
    uint32_t hash; // of its protocol, addresses and ports
    uint32_t size;
    uint16_t transport; // where its TCP, UDP or ICMP header starts
    uint16_t payload;   // where its payload starts
    uint8_t protocol, version, direction, tos;
};

_Static_assert(sizeof(struct weir_address) == 20 && sizeof(struct weir_info) == 64, "the host's layouts");

// For any plug-in.
WEIR_IMPORT(now) uint64_t weir_now(void);
WEIR_IMPORT(set_timer) void weir_set_timer(int id, uint64_t time);
WEIR_IMPORT(setting) int weir_setting(const char *key, size_t key_size, int nth, char *out, size_t room);
WEIR_IMPORT(log) void weir_log(const char *text, size_t size);
WEIR_IMPORT(fail) _Noreturn void weir_fail(const char *text, size_t size);
WEIR_IMPORT(counter) int weir_counter(const char *name, size_t size);
WEIR_IMPORT(count) void weir_count(int id, int64_t amount);
WEIR_IMPORT(checksum) uint32_t weir_checksum(const void *bytes, size_t size);
WEIR_IMPORT(classifier) int weir_classifier(const char *text, size_t size);
WEIR_IMPORT(matches) int weir_matches(weir_packet packet, int id);
WEIR_IMPORT(parse_address) int weir_parse_address(const char *text, size_t size, struct weir_address *out);
WEIR_IMPORT(size) size_t weir_size(weir_packet packet);
WEIR_IMPORT(describe) void weir_describe(weir_packet packet, struct weir_info *out);
WEIR_IMPORT(read) size_t weir_read(weir_packet packet, size_t offset, void *out, size_t size);
WEIR_IMPORT(write) void weir_write(weir_packet packet, size_t offset, const void *bytes, size_t size);
WEIR_IMPORT(resize) void weir_resize(weir_packet packet, size_t size);
WEIR_IMPORT(seal) void weir_seal(weir_packet packet);
WEIR_IMPORT(copy) weir_packet weir_copy(weir_packet packet);
WEIR_IMPORT(answer) weir_packet weir_answer(weir_packet packet, size_t size);
WEIR_IMPORT(drop) void weir_drop(weir_packet packet);

// For services.
WEIR_IMPORT(send) void weir_send(weir_packet packet);
WEIR_IMPORT(send_to) void weir_send_to(weir_packet packet, const struct weir_address *address);
WEIR_IMPORT(create) weir_packet weir_create(size_t size);
WEIR_IMPORT(connect) weir_connection weir_connect(const struct weir_address *address);
WEIR_IMPORT(send_on) void weir_send_on(weir_packet packet, weir_connection connection);
WEIR_IMPORT(finish) void weir_finish(weir_connection connection);
WEIR_IMPORT(abort) void weir_abort(weir_connection connection);
WEIR_IMPORT(defer) int weir_defer(weir_packet packet);

// The compiler calls these by itself, to copy or clear a structure.
#ifndef __wasi__
__attribute__((weak, no_builtin)) void *memset(void *to, int byte, size_t size) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)to)[i] = (uint8_t)byte;
    return to;
}

__attribute__((weak, no_builtin)) void *memcpy(void *restrict to, const void *restrict from, size_t size) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    return to;
}

__attribute__((weak, no_builtin)) void *memmove(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++) {
        size_t at = (uintptr_t)to < (uintptr_t)from ? i : size - 1 - i;
        ((uint8_t *)to)[at] = ((const uint8_t *)from)[at];
    }
    return to;
}
#endif

// Text.

__attribute__((no_builtin)) static inline size_t weir_length(const char *text) {
    size_t size = 0;
    while (text[size]) size++;
    return size;
}

static inline void weir_log_text(const char *text) { weir_log(text, weir_length(text)); }
static inline _Noreturn void weir_fail_text(const char *text) { weir_fail(text, weir_length(text)); }
static inline int weir_counter_text(const char *name) { return weir_counter(name, weir_length(name)); }
static inline int weir_classifier_text(const char *text) { return weir_classifier(text, weir_length(text)); }

// Writes a number in decimal, and returns where it starts.
static inline const char *weir_decimal(uint64_t number, char out[static 21]) {
    char *at = out + 20;
    *at = 0;
    do *--at = (char)('0' + number % 10);
    while (number /= 10);
    return at;
}

// Fails with several strings, joined.
#define WEIR_FAIL(...) weir_fail_parts((const char *const[]){__VA_ARGS__, NULL})

static inline _Noreturn void weir_fail_parts(const char *const *parts) {
    char text[512];
    size_t size = 0;
    for (; *parts; parts++)
        for (const char *at = *parts; *at && size < sizeof text; at++) text[size++] = *at;
    weir_fail(text, size);
}

// Settings. These read a key that may be given once, and refuse a bad value.

// Copies the value as a C string. False if the key is not given.
static inline bool weir_setting_text(const char *key, char *out, size_t room) {
    int size = weir_setting(key, weir_length(key), 0, out, room);
    if (size < 0) return false;
    if ((size_t)size >= room) WEIR_FAIL("the value of ", key, " is too long; shorten it");
    if (weir_setting(key, weir_length(key), 1, out, 0) >= 0) WEIR_FAIL(key, " is given twice; give it once");
    out[size] = 0;
    return true;
}

// A number from `least` to `most`, in decimal or with 0x. `usual` need not be in that range.
static inline int64_t weir_setting_number(const char *key, int64_t usual, uint32_t least, uint32_t most) {
    char text[64], from[21], to[21];
    if (!weir_setting_text(key, text, sizeof text)) return usual;
    unsigned base = text[0] == '0' && text[1] == 'x' ? 16 : 10;
    const char *digits = base == 16 ? text + 2 : text, *at = digits;
    uint64_t number = 0;
    for (; number <= most; at++) {
        unsigned digit = *at >= '0' && *at <= '9' ? *at - '0' : (*at | 32) >= 'a' ? (*at | 32) - 'a' + 10 : base;
        if (digit >= base) break;
        number = number * base + digit;
    }
    if (at == digits || *at || number < least || number > most)
        WEIR_FAIL("cannot use ", key, "=", text, "; give a whole number from ", weir_decimal(least, from), " to ",
                  weir_decimal(most, to));
    return (int64_t)number;
}

// False if the key is not given.
static inline bool weir_setting_address(const char *key, struct weir_address *out) {
    char text[128];
    if (!weir_setting_text(key, text, sizeof text)) return false;
    if (!weir_parse_address(text, weir_length(text), out))
        WEIR_FAIL("cannot use ", key, "=", text,
                  "; give an address and a port, like 192.0.2.2:9000 or [2001:db8::2]:9000");
    return true;
}

// Addresses.

static inline bool weir_is_ipv4(const struct weir_address *address) {
    for (int i = 0; i < 12; i++)
        if (address->ip[i] != (i < 10 ? 0 : 0xff)) return false;
    return true;
}

static inline bool weir_same_address(const struct weir_address *a, const struct weir_address *b) {
    for (int i = 15; i >= 0; i--)
        if (a->ip[i] != b->ip[i]) return false;
    return a->port == b->port;
}

// A queue of packets, which is empty when it is all zeroes. It is large, so make it static.

#ifndef WEIR_FIFO_SIZE
#define WEIR_FIFO_SIZE 4096
#endif

struct weir_fifo {
    uint32_t first, length;
    weir_packet packets[WEIR_FIFO_SIZE];
};

// False if it is full: the caller then still holds the packet.
static inline bool weir_fifo_push(struct weir_fifo *fifo, weir_packet packet) {
    if (fifo->length == WEIR_FIFO_SIZE) return false;
    fifo->packets[(fifo->first + fifo->length++) % WEIR_FIFO_SIZE] = packet;
    return true;
}

// Zero if it is empty.
static inline weir_packet weir_fifo_peek(const struct weir_fifo *fifo) {
    return fifo->length ? fifo->packets[fifo->first] : 0;
}

// Zero if it is empty.
static inline weir_packet weir_fifo_pop(struct weir_fifo *fifo) {
    if (!fifo->length) return 0;
    weir_packet packet = fifo->packets[fifo->first];
    fifo->first = (fifo->first + 1) % WEIR_FIFO_SIZE;
    fifo->length--;
    return packet;
}

#endif
