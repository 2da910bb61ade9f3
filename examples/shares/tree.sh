#!/bin/sh
# Builds this tree on your shared server, which starts if it is not running.
#
#   /             1 Gbit/s
#   |- files      4096 kbit/s
#   |  |- one     two thirds of that, or all while `two` is idle
#   |  '- two     one third, or all while `one` is idle
#   |- stream     8192 kbit/s
#   '- web        2048 kbit/s
set -eu

weir vif set /          --rate 1gbit
weir vif add /files     --rate 4096kbit
weir vif add /files/one --weight 2
weir vif add /files/two --weight 1
weir vif add /stream    --rate 8192kbit
weir vif add /web       --rate 2048kbit
