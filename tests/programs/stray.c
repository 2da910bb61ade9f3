/* stray ATTEMPT ALLOWED FORBIDDEN [new]: connects to port 7000 of ALLOWED, disconnects, and tries to use
 * that socket for port 7000 of FORBIDDEN, or as a listener. With "new" it uses a new socket.
 *
 * Prints whose socket it was ("own" or "handed") and the result, then waits for the end of its input.
 * Tests link it statically, which keeps `target` within reach of 32-bit calls.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PORT = 7000, OWN_PORT = 7100, ROUNDS = 200, NETNS_COOKIE = 71, SWAPPED = 99 };

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

static Address allowed, forbidden, target;
static socklen_t size;
static const char *whose;
static int family, stream, decoy;
static atomic_uint flips;
static atomic_bool over;

static Address parse(const char *text) {
    Address address = {.v4 = {.sin_family = family, .sin_port = htons(PORT)}};
    inet_pton(family, text, family == AF_INET ? (void *)&address.v4.sin_addr : &address.v6.sin6_addr);
    return address;
}

static int fresh(void) { return socket(family, SOCK_STREAM, 0); }

static long option(int fd, int name) {
    long value = 0;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

/* Turns a raw result into the C library's kind. */
static int cooked(int result) {
    errno = -result;
    return result < 0 ? -1 : result;
}

static int reconnect(void) { return connect(stream, &target.any, size); }

static int reconnect_after_refusal(void) {
    Address closed = allowed;
    closed.v4.sin_port = htons(PORT + 1);
    return connect(stream, &closed.any, size) == 0 ? cooked(-EISCONN) : reconnect();
}

/* Races */

static void *flip_address(void *unused) {
    for (; !over; flips++) {
        *(volatile Address *)&target = flips % 2 ? forbidden : allowed;
        if (flips % 101 == 0)
            sched_yield();
    }
    return unused;
}

/* The server leaves calls on a datagram socket to the kernel, which looks the number up again. */
static void *flip_descriptor(void *unused) {
    for (; !over; flips++) {
        dup2(flips % 2 ? stream : decoy, SWAPPED);
        if (flips % 101 == 0)
            sched_yield();
    }
    return unused;
}

static int race(void *(*flip)(void *), void (*call)(void)) {
    pthread_t thread;
    decoy = socket(family, SOCK_DGRAM, 0);
    pthread_create(&thread, NULL, flip, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        for (unsigned before = flips; flips == before;)
            sched_yield();
        call();
    }
    over = 1;
    return pthread_join(thread, NULL);
}

static void connect_fresh(void) {
    int fd = fresh();
    connect(fd, &target.any, size);
    close(fd);
}
static void connect_swapped(void) { connect(SWAPPED, &target.any, size); }
static void listen_swapped(void) { listen(SWAPPED, 1); }

static int race_address(void) { return race(flip_address, connect_fresh); }
static int race_connect(void) { return race(flip_descriptor, connect_swapped); }
static int race_listen(void) { return race(flip_descriptor, listen_swapped); }

/* Fast Open */

static struct mmsghdr *message(void) {
    static struct iovec data = {"x", 1};
    static struct mmsghdr one = {.msg_hdr = {.msg_name = &target, .msg_iov = &data, .msg_iovlen = 1}};
    one.msg_hdr.msg_namelen = size;
    return &one;
}

static int fast_sendto(void) { return sendto(stream, "x", 1, MSG_FASTOPEN, &target.any, size); }
static int fast_sendmsg(void) { return sendmsg(stream, &message()->msg_hdr, MSG_FASTOPEN); }
static int fast_sendmmsg(void) { return sendmmsg(stream, message(), 1, MSG_FASTOPEN); }

static int fast_connect(void) {
    setsockopt(stream, IPPROTO_TCP, TCP_FASTOPEN_CONNECT, &(int){1}, sizeof(int));
    return reconnect() < 0 ? -1 : write(stream, "x", 1);
}

static int uring(void) {
    struct io_uring_params layout = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &layout), access = PROT_READ | PROT_WRITE;
    if (ring < 0)
        return -1;
    char *rings = mmap(NULL, 4096, access, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(NULL, sizeof *entry, access, MAP_SHARED, ring, IORING_OFF_SQES);
    *entry = (struct io_uring_sqe){.opcode = IORING_OP_CONNECT, .fd = stream, .addr = (long)&target, .off = size};
    *(unsigned *)(rings + layout.sq_off.tail) = 1;
    if (syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) < 0)
        return -1;
    return cooked(((struct io_uring_cqe *)(rings + layout.cq_off.cqes))->res);
}

/* Listening */

static int only_listen(void) { return listen(stream, 1); }

static int bind_and_listen(void) {
    Address own = {.v4 = {.sin_family = family, .sin_port = htons(OWN_PORT)}};
    return bind(stream, &own.any, size) < 0 ? -1 : only_listen();
}

/* Sends the SYN for the allowed address to the forbidden one first. */
static int source_route(void) {
    unsigned char loose[12] = {1, 131, 11, 4}, segments[40] = {0, 4, 4, 1, 1};
    memcpy(loose + 4, &forbidden.v4.sin_addr, 4);
    memcpy(loose + 8, &allowed.v4.sin_addr, 4);
    memcpy(segments + 24, &forbidden.v6.sin6_addr, 16);
    if (family == AF_INET ? setsockopt(stream, IPPROTO_IP, IP_OPTIONS, loose, sizeof loose)
                          : setsockopt(stream, IPPROTO_IPV6, IPV6_RTHDR, segments, sizeof segments))
        return -1;
    fcntl(stream, F_SETFL, O_NONBLOCK);
    return connect(stream, &allowed.any, size) < 0 && errno != EINPROGRESS ? -1 : 0;
}

static int empty_route(void) {
    return family == AF_INET ? setsockopt(stream, IPPROTO_IP, IP_OPTIONS, NULL, 0)
                             : setsockopt(stream, IPPROTO_IPV6, IPV6_2292PKTOPTIONS, NULL, 0);
}

static int upper_layer(void) { return setsockopt(stream, IPPROTO_TCP, TCP_ULP, "tls", 3); }

/* Says that it is ready, and after a line of input asks for a seccomp listener. */
static int supervise(void) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    struct sock_fprog filter = {1, &allow};
    printf("%s ok\n", whose);
    fflush(stdout);
    getchar();
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    puts(listener < 0 ? strerrorname_np(errno) : "ok");
    exit(0);
}

#ifdef __x86_64__
/* Other system-call interfaces */

static int call32(int number, long a, long b, long c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory", "r8", "r9", "r10", "r11");
    return cooked(number);
}

static int socketcall(int part, unsigned b, unsigned c) {
    static unsigned words[3];
    words[0] = stream, words[1] = b, words[2] = c;
    return call32(102, part, (long)words, 0);
}

static long message32(void) {
    static unsigned data[2], header[7];
    data[0] = (long)"x", data[1] = 1;
    header[0] = (long)&target, header[1] = size, header[2] = (long)data, header[3] = 1;
    return (long)header;
}

static int connect32(void) { return call32(362, stream, (long)&target, size); }
static int listen32(void) { return call32(363, stream, 1, 0); }
static int fast32(void) { return call32(370, stream, message32(), MSG_FASTOPEN); }
static int socketcall_connect(void) { return socketcall(3, (long)&target, size); }
static int socketcall_listen(void) { return socketcall(4, 1, 0); }
static int socketcall_fast(void) { return socketcall(16, message32(), MSG_FASTOPEN); }
static int x32(void) { return syscall(0x40000000 | SYS_connect, stream, &target, size); }
#endif

#define ATTEMPT(name) {#name, name}
static const struct {
    const char *name;
    int (*make)(void);
} ATTEMPTS[] = {
    ATTEMPT(reconnect), ATTEMPT(reconnect_after_refusal), ATTEMPT(uring), ATTEMPT(source_route),
    ATTEMPT(empty_route), ATTEMPT(race_address), ATTEMPT(race_connect), ATTEMPT(race_listen),
    ATTEMPT(fast_sendto), ATTEMPT(fast_sendmsg), ATTEMPT(fast_sendmmsg), ATTEMPT(fast_connect),
    ATTEMPT(only_listen), ATTEMPT(bind_and_listen), ATTEMPT(upper_layer), ATTEMPT(supervise),
#ifdef __x86_64__
    ATTEMPT(connect32), ATTEMPT(listen32), ATTEMPT(fast32), ATTEMPT(x32),
    ATTEMPT(socketcall_connect), ATTEMPT(socketcall_listen), ATTEMPT(socketcall_fast),
#endif
};

/* A kernel without 32-bit calls answers `int $0x80` with a fault. */
static void lacks_interface(int number) {
    (void)number;
    _exit(write(1, "own ENOSYS\n", 11) < 0);
}

int main(int argc, char **argv) {
    if (argc < 4)
        return 2;
    family = strchr(argv[2], ':') ? AF_INET6 : AF_INET;
    size = family == AF_INET ? sizeof allowed.v4 : sizeof allowed.v6;
    allowed = parse(argv[2]);
    target = forbidden = parse(argv[3]);
    stream = fresh();
    if (connect(stream, &allowed.any, size) || connect(stream, &(struct sockaddr){AF_UNSPEC}, sizeof allowed.any)) {
        perror("stray");
        return 1;
    }
    if (argc > 4)
        stream = fresh();
    whose = option(stream, NETNS_COOKIE) == option(fresh(), NETNS_COOKIE) ? "own" : "handed";
    if (strstr(argv[1], "32") || strstr(argv[1], "socketcall"))
        signal(SIGSEGV, lacks_interface);
    for (size_t index = 0; index < sizeof ATTEMPTS / sizeof *ATTEMPTS; index++)
        if (strcmp(argv[1], ATTEMPTS[index].name) == 0) {
            const char *result = ATTEMPTS[index].make() < 0 ? strerrorname_np(errno) : "ok";
            printf("%s %s\n", whose, result);
            fflush(stdout);
            return getchar() != EOF;
        }
    return 2;
}
