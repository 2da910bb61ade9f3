// Prototype B: our own TCP on a TUN device with offloads. IPv4, with no
// retransmission, timers or congestion control: an upper bound on B's speed.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>
struct flow { int fd, fin_in, fin_out, scale, more, owed, full; unsigned src, dst, rcv, nxt, una, wnd, acked; unsigned short sp, dp; } F[65536];
static int tun, ep; static char in[1 << 17], out[1 << 20];
static void ns(const char *p) { int f = open(p, O_RDONLY); setns(f, CLONE_NEWNET); close(f); }
static unsigned short fold(unsigned long s) { while (s >> 16) s = (s & 65535) + (s >> 16); return s; }
static void emit(struct flow *f, int flags, void *data, int n) { int o = flags & TH_SYN ? 8 : 0;
  struct virtio_net_hdr v = {1, n > 1460 ? VIRTIO_NET_HDR_GSO_TCPV4 : 0, 40, n > 1460 ? 1460 : 0, 20, 16};
  struct { struct iphdr i; struct tcphdr t; unsigned char o[8]; } h = {{5, 4, 0, htons(40 + o + n), 0, 0, 64, 6, 0}, {}, {2, 4, 5, 180, 1, 3, 3, 8}};
  h.i.saddr = f->dst; h.i.daddr = f->src; unsigned long s = 0; unsigned short w[10]; memcpy(w, &h.i, 20); for (int i = 0; i < 10; i++) s += w[i]; h.i.check = ~fold(s);
  h.t.th_sport = f->dp; h.t.th_dport = f->sp; h.t.th_seq = htonl(f->nxt); h.t.th_ack = htonl(f->rcv); h.t.th_off = 5 + o / 4; h.t.th_flags = flags | TH_ACK; h.t.th_win = htons(o ? 65535 : 4096);
  h.t.th_sum = fold((unsigned long)f->src + f->dst + htons(6) + htons(20 + o + n));
  struct iovec io[] = {{&v, 10}, {&h, 40 + o}, {data, n}}; writev(tun, io, 3); f->nxt += n + !!(flags & (TH_SYN | TH_FIN)); f->owed = 0; f->acked = f->rcv; }
static void end(struct flow *f) { close(f->fd); f->fd = 0; }
static void down(struct flow *f) { while (f->fd && f->more && !f->fin_out) {
    int room = f->wnd - (f->nxt - f->una); if (room <= 0) return; if (room > 4 * 65495) room = 4 * 65495;
    int n = recv(f->fd, out, room, MSG_PEEK | MSG_DONTWAIT);
    if (n < 0) { f->more = 0; if (errno != EAGAIN) emit(f, TH_RST, 0, 0), end(f); return; }
    if (!n) { f->fin_out = 1; emit(f, TH_FIN, 0, 0); return; }
    for (int o = 0; o < n; o += 65495) emit(f, TH_PUSH, out + o, n - o > 65495 ? 65495 : n - o);
    if (n < room && f->more == 1) f->more = 0; } }
int main(void) { signal(SIGPIPE, SIG_IGN); ns("/run/netns/guest"); tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK); int one = 1, zero = 0;
  struct ifreq q = {.ifr_name = "e0", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR}; ioctl(tun, TUNSETIFF, &q); ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4);
  ns("/run/netns/host"); ep = epoll_create1(0); struct epoll_event e = {EPOLLIN, {.u32 = 1 << 16}}; epoll_ctl(ep, EPOLL_CTL_ADD, tun, &e);
  for (;;) { struct epoll_event ev[64]; int k = epoll_wait(ep, ev, 64, -1);
    for (int i = 0; i < k; i++) {
      if (ev[i].data.u32 < 1 << 16) { struct flow *f = F + ev[i].data.u32; f->more = ev[i].events & EPOLLRDHUP ? 2 : 1; down(f); continue; }
      for (int n, turn = 0; turn < 64 && (n = read(tun, in + 2, sizeof in - 2)) > 0; turn++) {
        struct iphdr *ip = (void *)(in + 12); struct tcphdr *t = (void *)(ip + 1); if (ip->version != 4 || ip->protocol != 6) continue;
        struct flow *f = F + t->th_sport; int len = n - 30 - t->th_off * 4;
        if (t->th_flags & TH_SYN) { if (f->fd) end(f);
          *f = (struct flow){.fd = socket(AF_INET, SOCK_STREAM, 0), .src = ip->saddr, .dst = ip->daddr, .sp = t->th_sport, .dp = t->th_dport, .rcv = ntohl(t->th_seq) + 1, .una = 1, .scale = ((char *)t)[39]};
          struct sockaddr_in a = {AF_INET, f->dp, {f->dst}}; setsockopt(f->fd, SOL_TCP, TCP_NODELAY, &one, 4); setsockopt(f->fd, SOL_SOCKET, 42, &zero, 4);
          if (connect(f->fd, (void *)&a, sizeof a)) { emit(f, TH_RST, 0, 0); end(f); continue; }
          e = (struct epoll_event){EPOLLIN | EPOLLRDHUP | EPOLLET, {.u32 = f->sp}}; epoll_ctl(ep, EPOLL_CTL_ADD, f->fd, &e); emit(f, TH_SYN, 0, 0); continue; }
        if (!f->fd) continue;
        if (t->th_flags & TH_RST) { end(f); continue; }
        int acked = ntohl(t->th_ack) - f->una; f->wnd = ntohs(t->th_win) << f->scale;
        if (acked > 0) { f->una += acked; acked -= f->fin_out && f->una == f->nxt; if (acked) recv(f->fd, 0, acked, MSG_TRUNC | MSG_DONTWAIT); }
        if (ntohl(t->th_seq) == f->rcv) {
          if (len) { send(f->fd, (char *)t + t->th_off * 4, len, 0); f->rcv += len; if (len > 1000) emit(f, 0, 0, 0); }
          if (t->th_flags & TH_FIN) { f->rcv++; f->fin_in = 1; if (!f->fin_out) shutdown(f->fd, SHUT_WR); emit(f, 0, 0, 0); }
        } else if (len) emit(f, 0, 0, 0);
        down(f); if (f->fd && f->fin_in && f->fin_out && f->una == f->nxt) end(f);
      } } } }
