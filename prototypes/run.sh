#!/bin/bash
# Measures both prototypes beside pasta in a closed lab. Run as root: run.sh PASTA
[ -n "$IN" ] || IN=1 exec unshare -mnpf --mount-proc bash "$0" "$@"
cd "$(dirname "$0")"; mount -t tmpfs none /dev/net; mknod -m666 /dev/net/tun c 10 200; mount -t tmpfs none /run; mkdir /run/w
gcc -O2 -w splice.c -o /run/a; gcc -O2 -w -fno-strict-aliasing translate.c -o /run/b
x() { ip netns exec "$@"; }
mk() { for n; do ip netns add $n; ip -n $n link set lo up; x $n sysctl -qw net.ipv4.tcp_congestion_control=reno; done; }
mk host far; ip -n host link add h0 type veth peer f0 netns far
ip -n host addr add 192.0.2.1/24 dev h0; ip -n far addr add 192.0.2.2/24 dev f0; ip -n host link set h0 up; ip -n far link set f0 up
ip -n host route add default via 192.0.2.2
head -c 1024 /dev/zero >/run/w/f
echo 'pid /run/n.pid; error_log /dev/null; events{} http{access_log off; keepalive_requests 9999999; server{listen 80; root /run/w;}}' >/run/n.conf
x far nginx -c /run/n.conf; x far iperf3 -sD; x far sockperf sr --tcp >/dev/null & sleep 1
cat >/run/load <<'L'
for r in "" -R; do printf '%s ' "$(timeout 6 iperf3 -c 192.0.2.2 -t2 -fg $r | awk '/receiver/{print $7}')"; done
printf '%s ' "$(sockperf pp --tcp -i 192.0.2.2 -t1 --full-rtt | awk '/percentile 50/{print $NF}')"
printf '%s ' "$(wrk -t1 -c32 -d2 http://192.0.2.2/f | awk '/^Requests/{print $2}')"
wrk -t1 -c32 -d2 -H 'Connection: close' http://192.0.2.2/f | awk '/^Requests/{print $2}'
L
setup_a() { mk guest relay; M=02:00:00:00:00:01
  ip -n guest link add e0 address $M type veth peer e0 address $M netns relay
  for n in guest relay; do ip -n $n link set e0 arp off up; done
  ip -n guest addr add 198.51.100.9/32 dev e0; ip -n guest route add default via 198.51.100.1 dev e0 onlink
  ip -n relay route add 198.51.100.1 dev e0; ip -n relay route add 198.51.100.9 via 198.51.100.1 dev e0; ip -n relay route add local default dev lo
  x relay sysctl -qw net.ipv4.tcp_max_tw_buckets=0; tc -n relay qdisc add dev e0 clsact
  tc -n relay filter add dev e0 ingress bpf da bytecode '6,48 0 0 11,21 3 0 85,48 0 0 47,21 0 1 2,6 0 0 2,6 0 0 0'
  /run/a & P=$!; sleep .2; }
hop() { for n in guest relay; do ip -n $n neigh replace 198.51.100.1 lladdr 02:00:00:00:00:$1 dev e0; done; }
echo "up down rtt kept fresh"
for round in 1 2 3; do
  echo "native $(x host sh /run/load)"
  setup_a; echo "A $(x guest sh /run/load)"
  for n in guest relay; do x $n sysctl -qw net.ipv4.tcp_rmem="4096 131072 1048576" net.ipv4.tcp_wmem="4096 16384 524288"; done
  echo "A-small-buffers $(x guest sh /run/load)"
  for n in guest relay; do ip -n $n link set e0 mtu 65520; done
  echo "A-small-buffers-mtu-65520 $(x guest sh /run/load)"
  for n in guest relay; do ip -n $n link set e0 mtu 1500; done
  [ $round = 1 ] && { (sleep 1; hop 77; sleep 1; hop 01) & x guest iperf3 -c 192.0.2.2 -t3 -i.5 -R | grep sec; }
  kill $P; ip netns del guest; ip netns del relay
  mk guest; /run/b & P=$!; sleep .2; ip -n guest link set e0 up; ip -n guest addr add 198.51.100.9/32 dev e0; ip -n guest route add default dev e0
  echo "B $(x guest sh /run/load)"; kill $P; ip netns del guest
  echo "pasta $(x host setpriv --reuid 1000 --regid 1000 --clear-groups "$1" -q --no-map-gw --config-net -- sh /run/load)"
done
