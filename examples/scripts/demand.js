// Shifts a total rate, each way, to the hosts that want it. Those that want more than there is get equal shares.
//
//     weir script --etcd URL demand.js VIF TOTAL [FLEET]
//     weir script --etcd etcd1:2379 demand.js /backup 100mbit
//
// Each host claims what it uses, or that it is held back. Only the oldest host reads the claims. It publishes one
// number: the most that any host may have. So etcd's work grows with the hosts, and not with their square.

const [path, rate, fleet = "demand"] = weir.args;
if (!rate) throw new Error("give a VIF and the fleet's rate, like /backup 100mbit");
const vif = weir.vif(path) ?? weir.root.add(path);
const total = weir.bits(rate);

const TICK_MS = 200;
/** A host that is not held back may grow by this factor, and by its part of this share of the total. */
const HEADROOM = 1.25;
const RESERVE = 0.02;
/** For each host, so that a larger fleet reports mere changes of use less often. */
const QUIET_MS = 5;

/** Bits per second up and down. Null is as much as can be had. @typedef {(number | null)[]} Claim */
const hosts = weir.tuple(`${fleet}.hosts`);
/** @type {Tuple<Claim>} */
const claims = weir.tuple(`${fleet}.claims`);
/** It allows for the claims up to `revision`. @type {Tuple<{levels: number[], revision: number}>} */
const plans = weir.tuple(`${fleet}.plans`);

/** The highest rate at which no host's share takes the sum over the total. @param {Claim} wishes */
function level(wishes) {
  const sorted = wishes.map((wish) => wish ?? Infinity).sort((a, b) => a - b || 0);
  let left = total;
  for (const [index, wish] of sorted.entries()) {
    const share = left / (sorted.length - index);
    if (wish >= share) return share;
    left -= wish;
  }
  return left + (sorted.at(-1) ?? 0);
}

let planned = -1;
function lead() {
  if (hosts.first !== weir.member || !claims.connected || claims.revision === planned) return;
  planned = claims.revision;
  const all = claims.values();
  plans.value = { levels: [0, 1].map((way) => Math.round(level(all.map((claim) => claim[way])))), revision: planned };
}

/** @type {Claim} */
let granted = [0, 0];
let rates = [0, 0];
function follow() {
  const plan = plans.get(hosts.first);
  if (!plan || !plans.connected) return;
  // A host takes more only once the others have been told to leave it.
  if ((claims.written ?? Infinity) <= plan.revision) granted = claims.value ?? granted;
  const reserve = (total * RESERVE) / hosts.size;
  const next = plan.levels.map((level, way) => Math.min(level, (granted[way] ?? Infinity) * HEADROOM + reserve));
  if (next.some((rate, way) => rate !== rates[way])) vif.rate = /** @type {[number, number]} */ (rates = next);
}

const sample = () => {
  const { up, down } = vif.counters;
  return { time: weir.now(), lanes: [up, down], rates };
};
let [before, claimed, slack] = [sample(), 0, [Infinity, Infinity]];
function measure() {
  const [now, last] = [sample(), claims.value ?? [0, 0]];
  const claim = now.lanes.map((lane, way) => {
    const used = Math.round(((lane.bytes - before.lanes[way].bytes) * 8000) / (now.time - before.time));
    const isFull = used > 0 && used >= 0.9 * Math.min(before.rates[way], now.rates[way]);
    slack[way] = isFull ? 0 : slack[way] + 1;
    // TCP takes a moment to fill a rate that has just grown.
    return isFull || (slack[way] <= 2 && used > 0) ? null : used;
  });
  before = now;
  const flips = claim.some((wish, way) => (wish === null) !== (last[way] === null));
  const drifts = claim.some(
    (wish, way) => Math.abs((wish ?? 0) - (last[way] ?? 0)) > 0.1 * (last[way] ?? 0) + (0.01 * total) / hosts.size,
  );
  if (flips || (drifts && now.time - claimed > QUIET_MS * hosts.size)) [claims.value, claimed] = [claim, now.time];
}

hosts.value = true;
claims.value = [0, 0];
vif.rate = /** @type {[number, number]} */ (rates = [0, 1].map(() => (total * RESERVE) / hosts.size));
plans.onChange(follow);
setInterval(() => {
  // Without etcd, each host keeps its last share.
  if (!hosts.connected) return;
  measure();
  lead();
}, TICK_MS);
