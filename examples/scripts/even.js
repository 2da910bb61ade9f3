// Divides a total rate evenly between the hosts that run it.
//
//     weir script --etcd URL even.js VIF TOTAL [FLEET]
//     weir script --etcd etcd1:2379 even.js /backup 100mbit

const [path, rate, fleet = "even"] = weir.args;
if (!rate) throw new Error("give a VIF and the fleet's rate, like /backup 100mbit");
const vif = weir.vif(path) ?? weir.root.add(path);
const total = weir.bits(rate);

const hosts = weir.tuple(fleet);
hosts.value = true;

let counted = 0;
function divide() {
  // Without etcd, each host keeps its last share.
  if (!hosts.connected || hosts.size === counted) return;
  counted = hosts.size;
  vif.rate = total / counted;
  console.log(`1 of ${counted} hosts`);
}
hosts.onChange(divide);
divide();
