/* relay udp|tcp PORT TO_ADDRESS TO_PORT BUFFER_BYTES: the plainest relay, which blocks in each call.
 * It forwards one way, and takes one connection at a time. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static char data[256 << 10];
static int buffer_bytes;

static int must(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static int open_socket(int kind) {
    int fd = must(socket(AF_INET, kind, 0), "socket"), on = 1;
    must(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof buffer_bytes), "SO_RCVBUF");
    must(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes), "SO_SNDBUF");
    if (kind == SOCK_STREAM)
        must(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
    return fd;
}

static void relay_datagrams(int in, const struct sockaddr_in *to) {
    for (int out = open_socket(SOCK_DGRAM);;) {
        int length = must(recvfrom(in, data, sizeof data, 0, NULL, NULL), "recvfrom");
        sendto(out, data, length, 0, (const struct sockaddr *)to, sizeof *to);
    }
}

static void relay_connections(int listener, const struct sockaddr_in *to) {
    signal(SIGPIPE, SIG_IGN);
    for (must(listen(listener, 16), "listen");;) {
        int in = must(accept(listener, NULL, NULL), "accept"), out = open_socket(SOCK_STREAM);
        if (connect(out, (const struct sockaddr *)to, sizeof *to) == 0)
            for (ssize_t length; (length = read(in, data, sizeof data)) > 0 && write(out, data, length) == length;)
                continue;
        close(in);
        close(out);
    }
}

int main(int count, char **words) {
    if (count != 6)
        return 2;
    struct sockaddr_in here = {.sin_family = AF_INET, .sin_port = htons(atoi(words[2]))};
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(atoi(words[4]))};
    to.sin_addr.s_addr = inet_addr(words[3]);
    buffer_bytes = atoi(words[5]);
    int udp = strcmp(words[1], "udp") == 0, in = open_socket(udp ? SOCK_DGRAM : SOCK_STREAM);
    must(bind(in, (struct sockaddr *)&here, sizeof here), "bind");
    (udp ? relay_datagrams : relay_connections)(in, &to);
}
