// Prototype A: the kernel ends the guest's TCP in a relay namespace; we splice.
// IPv4, lossless. SIGUSR1 makes it forward every frame itself (see run.sh).
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>
static int ep, peer[20000], pipes[20000][2], held[20000], eof[20000], byport[65536], door[65536], isdoor[20000];
static void ns(const char *p) { int f = open(p, O_RDONLY); setns(f, CLONE_NEWNET); close(f); }
static void watch(int fd, int ev) { struct epoll_event e = {ev, {.fd = fd}}; epoll_ctl(ep, EPOLL_CTL_ADD, fd, &e); }
static int tap(const char *path) { // SYNs, and frames sent to the worker's own MAC (..:77)
  ns(path); int s = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0), one = 1, big = 4 << 20;
  struct sock_filter f[] = {{0x30,0,0,5},{0x15,2,0,0x77},{0x30,0,0,47},{0x15,0,1,2},{6,0,0,1<<20},{6,0,0,0}};
  struct sock_fprog p = {6, f}; setsockopt(s, SOL_SOCKET, SO_ATTACH_FILTER, &p, sizeof p);
  setsockopt(s, SOL_PACKET, PACKET_VNET_HDR, &one, 4); setsockopt(s, SOL_PACKET, PACKET_IGNORE_OUTGOING, &one, 4);
  setsockopt(s, SOL_SOCKET, SO_RCVBUF, &big, 4);
  struct sockaddr_ll a = {AF_PACKET, htons(3), if_nametoindex("e0")}; bind(s, (void *)&a, sizeof a); return s;
}
static int spare[64][2], spares;
static void done(int a) { int b = peer[a]; int v[] = {a, b};
  for (int i = 0; i < 2; i++) { int f = v[i]; if (held[f]) close(pipes[f][0]), close(pipes[f][1]); held[f] = eof[f] = peer[f] = 0; close(f); } }
static void pump(int s) { int d = peer[s];
  while (d && !eof[s]) {
    if (!held[s]) {
      if (!spares) { pipe2(spare[0], O_NONBLOCK); fcntl(spare[0][0], F_SETPIPE_SZ, 1 << 18); spares = 1; }
      int n = splice(s, 0, spare[spares - 1][1], 0, 1 << 20, SPLICE_F_NONBLOCK);
      if (n < 0) { if (errno != EAGAIN) done(s); return; }
      if (!n) { eof[s] = 1; if (eof[d]) done(s); else shutdown(d, SHUT_WR); return; }
      held[s] = n; memcpy(pipes[s], spare[--spares], 8);
    }
    int n = splice(pipes[s][0], 0, d, 0, held[s], SPLICE_F_NONBLOCK);
    if (n < 0) { if (errno != EAGAIN) done(s); return; }
    if (!(held[s] -= n)) memcpy(spare[spares++], pipes[s], 8);
  } }
int main(void) { signal(SIGPIPE, SIG_IGN); int one = 1; ep = epoll_create1(0);
  int g = tap("/run/netns/guest"), r = tap("/run/netns/relay"); ns("/run/netns/host");
  watch(r, EPOLLIN); watch(g, EPOLLIN); static unsigned char b[1 << 17]; unsigned char *eth = b + 10, *ip = eth + 14, *t = ip + 20;
  for (;;) { struct epoll_event ev[64]; int k = epoll_wait(ep, ev, 64, -1);
    for (int i = 0; i < k; i++) { int fd = ev[i].data.fd, n;
      if (fd == r || fd == g) while ((n = read(fd, b, sizeof b)) > 0) {
        if (t[13] != 2) { eth[5] = 1; write(fd == r ? g : r, b, n); continue; }
        if (eth[11] == 0x55) continue;
        struct sockaddr_in a = {AF_INET}; memcpy(&a.sin_port, t + 2, 2); int port = a.sin_port;
        if (!door[port]) { ns("/run/netns/relay"); int l = door[port] = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0); ns("/run/netns/host");
          setsockopt(l, SOL_TCP, TCP_NODELAY, &one, 4); bind(l, (void *)&a, sizeof a); listen(l, 4096); isdoor[l] = 1; watch(l, EPOLLIN); }
        memcpy(&a.sin_addr, ip + 16, 4); int h = socket(AF_INET, SOCK_STREAM, 0); setsockopt(h, SOL_TCP, TCP_NODELAY, &one, 4);
        if (connect(h, (void *)&a, sizeof a)) { close(h); continue; }
        fcntl(h, F_SETFL, O_NONBLOCK); byport[*(unsigned short *)t] = h; eth[5] = 1; eth[11] = 0x55; write(g, b, n);
      } else if (isdoor[fd]) { struct sockaddr_in a; socklen_t l = sizeof a; int c = accept4(fd, (void *)&a, &l, SOCK_NONBLOCK); if (c < 0) continue;
        int h = byport[a.sin_port]; peer[c] = h; peer[h] = c; watch(c, EPOLLIN | EPOLLOUT | EPOLLET); watch(h, EPOLLIN | EPOLLOUT | EPOLLET);
      } else { if (ev[i].events & ~EPOLLOUT) pump(fd); if (peer[fd] && held[peer[fd]]) pump(peer[fd]); }
    } } }
