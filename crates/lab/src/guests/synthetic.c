/* synthetic stream|vhost-user|qemu-user SOCKET CMD...: a machine without emulation.
 *
 * CMD runs in a new network namespace, whose kernel stands for the machine's. A child carries the frames of its
 * TAP device eth0 to SOCKET: as QEMU's stream does, or as Linux's virtio driver does. With qemu-user, that child
 * becomes a QEMU that joins the device to its own user network. The child ends with CMD. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <linux/virtio_ring.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

enum { RING = 256, PAGE = 4096, LARGEST = 17 * PAGE, HEADER = 12, RINGS = 8 * PAGE, TURN = 64 };
enum { MEMORY = RINGS + RING * (PAGE + LARGEST) };
#define BIT(number) (1ULL << (number))
#define FENCE __atomic_thread_fence(__ATOMIC_SEQ_CST)

static long must(long result, const char *what) {
    if (result < 0) perror(what), exit(1);
    return result;
}

static void send_with(int socket, void *bytes, size_t size, int fd) {
    char space[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = space, message.msg_controllen = sizeof space;
        *(struct cmsghdr *)space = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA((struct cmsghdr *)space), &fd, sizeof fd);
    }
    must(sendmsg(socket, &message, 0), "sendmsg");
}

static int receive_fd(int socket) {
    char byte, space[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {NULL, 0, &(struct iovec){&byte, 1}, 1, space, sizeof space, 0};
    if (recvmsg(socket, &message, 0) != 1) exit(1);
    return *(int *)CMSG_DATA((struct cmsghdr *)space);
}

static void stream(int tap, int socket) {
    static unsigned char up[4 * LARGEST], down[4 * LARGEST];
    size_t up_start = 0, up_end = 0, down_end = 0;
    for (;;) {
        int blocked = up_start < up_end;
        struct pollfd ready[] = {{tap, blocked ? 0 : POLLIN, 0}, {socket, POLLIN | (blocked ? POLLOUT : 0), 0}};
        poll(ready, 2, -1);
        /* QEMU writes each frame by itself. */
        for (int turn = 0; turn < TURN && (blocked || ready[0].revents); turn++) {
            if (up_start == up_end) {
                ssize_t size = read(tap, up + 4, LARGEST);
                if (size < 0) break;
                *(uint32_t *)up = htonl(size), up_start = 0, up_end = size + 4;
            }
            ssize_t sent = send(socket, up + up_start, up_end - up_start, MSG_DONTWAIT);
            if (sent < 0) break;
            up_start += sent;
        }
        if (!(ready[1].revents & ~POLLOUT)) continue;
        ssize_t got = read(socket, down + down_end, sizeof down - down_end);
        if (got <= 0) return;
        size_t start = 0, size;
        for (down_end += got; down_end - start >= 4; start += 4 + size) {
            if (down_end - start < 4 + (size = ntohl(*(uint32_t *)(down + start)))) break;
            (void)!write(tap, down + start + 4, size);
        }
        memmove(down, down + start, down_end -= start);
    }
}

struct queue {
    struct vring ring;
    uint16_t offered, announced, seen;
    int kick, call;
};
static uint64_t features;
static unsigned char *memory;

static uint64_t ask(int socket, uint32_t request, const void *body, uint32_t size, int fd) {
    uint32_t message[32] = {request, 1, size};
    uint64_t answer = 0;
    memcpy(message + 3, body, size);
    send_with(socket, message, 12 + size, fd);
    if (size == 0 && request != 3 && recv(socket, message, 20, MSG_WAITALL) == 20) memcpy(&answer, message + 3, 8);
    return answer;
}

static void offer(struct queue *queue, uint16_t head) { queue->ring.avail->ring[queue->offered++ % RING] = head; }

static void announce(struct queue *queue) {
    uint16_t before = queue->announced;
    if (before == queue->offered) return;
    __atomic_store_n(&queue->ring.avail->idx, queue->announced = queue->offered, __ATOMIC_RELEASE);
    FENCE;
    if (features & BIT(VIRTIO_RING_F_EVENT_IDX) ? vring_need_event(vring_avail_event(&queue->ring), queue->offered, before)
                                                : !(queue->ring.used->flags & VRING_USED_F_NO_NOTIFY))
        eventfd_write(queue->kick, 1);
}

static int has_used(struct queue *queue) { return __atomic_load_n(&queue->ring.used->idx, __ATOMIC_ACQUIRE) != queue->seen; }

/* Asks for an interrupt, and says whether it is too late for one. */
static int await(struct queue *queue) {
    vring_used_event(&queue->ring) = queue->seen;
    FENCE;
    return has_used(queue);
}

/* A TAP device does not take a device's word for a checksum, but it takes one that is left out. */
static void trust(unsigned char *frame) {
    struct virtio_net_hdr *header = (void *)frame;
    int v6 = frame[HEADER + 12] == 0x86, protocol = frame[HEADER + (v6 ? 20 : 23)];
    if (header->flags == VIRTIO_NET_HDR_F_DATA_VALID && frame[HEADER + 13] != 6 && (protocol == 6 || protocol == 17))
        *header = (struct virtio_net_hdr){VIRTIO_NET_HDR_F_NEEDS_CSUM, 0, 0, 0, v6 ? 54 : 34, protocol == 6 ? 16 : 6};
}

static void vhost_user(int tap, int socket) {
    const char *lacking = getenv("LACKING_FEATURES");
    uint64_t wanted = BIT(0) | BIT(1) | BIT(7) | BIT(8) | BIT(11) | BIT(12) | BIT(15) | BIT(29) | BIT(30) | BIT(32);
    features = ask(socket, 1, "", 0, -1) & wanted & ~strtoull(lacking ? lacking : "0", NULL, 0);
    ask(socket, 3, "", 0, -1);
    ask(socket, 2, &features, 8, -1);
    must(ioctl(tap, TUNSETVNETHDRSZ, &(int){HEADER}), "TUNSETVNETHDRSZ");
    must(ioctl(tap, TUNSETOFFLOAD, (features & BIT(0) ? TUN_F_CSUM : 0) | (features & BIT(11) ? TUN_F_TSO4 | TUN_F_TSO6 : 0)), "TUNSETOFFLOAD");
    int file = must(memfd_create("memory", 0), "memfd_create");
    must(ftruncate(file, MEMORY), "ftruncate");
    memory = mmap(NULL, MEMORY, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    ask(socket, 5, (uint64_t[]){1, 0, MEMORY, (uintptr_t)memory, 0}, 40, file);
    struct queue queues[2] = {0}, *rx = queues, *tx = queues + 1;
    for (uint64_t index = 0; index < 2; index++) {
        struct queue *queue = queues + index;
        vring_init(&queue->ring, RING, memory + index * RINGS / 2, PAGE);
        queue->kick = eventfd(0, EFD_NONBLOCK), queue->call = eventfd(0, EFD_NONBLOCK);
        ask(socket, 8, (uint32_t[]){index, RING}, 8, -1);
        ask(socket, 10, (uint32_t[]){index, 0}, 8, -1);
        ask(socket, 9, (uint64_t[]){index, (uintptr_t)queue->ring.desc, (uintptr_t)queue->ring.used, (uintptr_t)queue->ring.avail, 0}, 40, -1);
        ask(socket, 13, &index, 8, queue->call);
        ask(socket, 12, &index, 8, queue->kick);
        ask(socket, 18, (uint32_t[]){index, 1}, 8, -1);
    }
    int unused[RING], unused_count = 0;
    for (int head = RING - 1; head >= 0; head--) {
        rx->ring.desc[head] = (struct vring_desc){RINGS + head * PAGE, PAGE, VRING_DESC_F_WRITE, 0};
        tx->ring.desc[head].addr = RINGS + RING * PAGE + head * LARGEST;
        unused[unused_count++] = head;
        offer(rx, RING - 1 - head);
    }
    for (int readable = 1;;) {
        while (has_used(tx)) unused[unused_count++] = tx->ring.used->ring[tx->seen++ % RING].id;
        for (int turn = 0; readable && turn < TURN && unused_count > 0; turn++) {
            struct vring_desc *descriptor = tx->ring.desc + unused[unused_count - 1];
            ssize_t size = read(tap, memory + descriptor->addr, LARGEST);
            if (size < 0) break;
            descriptor->len = size;
            offer(tx, unused[--unused_count]);
            announce(tx);
        }
        for (int turn = 0; turn < TURN && has_used(rx); turn++) {
            struct iovec parts[RING];
            int count = 1, pieces = 0;
            for (int part = 0; part < count; part++) {
                struct vring_used_elem used = rx->ring.used->ring[rx->seen++ % RING];
                unsigned char *start = memory + rx->ring.desc[used.id].addr;
                if (part == 0 && features & BIT(15)) count = ((struct virtio_net_hdr_mrg_rxbuf *)start)->num_buffers;
                parts[pieces++] = (struct iovec){start, used.len};
                offer(rx, used.id);
            }
            trust(parts[0].iov_base);
            (void)!writev(tap, parts, pieces);
            announce(rx);
        }
        announce(rx);
        int is_busy = await(rx) | (unused_count == 0 && await(tx));
        struct pollfd ready[] = {{tap, unused_count ? POLLIN : 0, 0}, {rx->call, POLLIN, 0}, {tx->call, POLLIN, 0}, {socket, POLLIN, 0}};
        poll(ready, 4, is_busy ? 0 : -1);
        if (ready[3].revents) return;
        readable = ready[0].revents;
        for (int index = 0; index < 2; index++)
            if (ready[1 + index].revents) eventfd_read(queues[index].call, &(eventfd_t){0});
    }
}

static void carry(const char *mode, const char *path, int tap) {
    char device[32];
    if (!strcmp(mode, "qemu-user")) {
        sprintf(device, "tap,id=a,fd=%d", tap);
        must(execlp("qemu-system-x86_64", "qemu", "-machine", "none", "-nodefaults", "-display", "none", "-netdev", device, "-netdev", "user,id=b",
                    "-netdev", "hubport,id=c,hubid=0,netdev=a", "-netdev", "hubport,id=d,hubid=0,netdev=b", NULL), "qemu-system-x86_64");
    }
    struct sockaddr_un address = {AF_UNIX, ""};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    for (int tries = 0; connect(fd, (void *)&address, sizeof address) < 0; tries++) must(tries < 3000 ? usleep(10000) : -1, path);
    (strcmp(mode, "stream") ? vhost_user : stream)(tap, fd);
}

static void map(const char *file, const char *format, int id) {
    int fd = must(open(file, O_WRONLY | O_CLOEXEC), file);
    must(dprintf(fd, format, id), file);
}

int main(int count, char **words) {
    int pair[2], user = geteuid(), group = getegid();
    if (count < 4) return fputs("usage: synthetic stream|vhost-user|qemu-user SOCKET CMD...\n", stderr), 2;
    must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair), "socketpair");
    if (must(fork(), "fork") == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(pair[1]), dup2(open("/dev/null", O_RDWR), 0), dup2(0, 1);
        return carry(words[1], words[2], receive_fd(pair[0])), 0;
    }
    must(unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWNS), "unshare");
    map("/proc/self/setgroups", "deny", 0), map("/proc/self/uid_map", "0 %d 1", user), map("/proc/self/gid_map", "0 %d 1", group);
    /* As on the lab's hosts. */
    map("/proc/sys/net/ipv4/tcp_congestion_control", "reno", 0), map("/proc/sys/net/ipv6/conf/default/accept_dad", "0", 0);
    int tap = must(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC), "/dev/net/tun");
    struct ifreq request = {.ifr_name = "eth0", .ifr_flags = IFF_TAP | IFF_NO_PI | (strcmp(words[1], "vhost-user") ? 0 : IFF_VNET_HDR)};
    must(ioctl(tap, TUNSETIFF, &request), "TUNSETIFF");
    send_with(pair[1], "!", 1, tap);
    must(execvp(words[3], words + 3), words[3]);
}
