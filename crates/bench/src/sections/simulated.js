// Put before a fleet's example, it stands in for the host's VIF, and prints each new rate with its time.
// In each period, another tenth of the hosts wants all that it can get, and the rest nothing.

const [NUMBER, PERIOD_MS] = weir.args.slice(3).map(Number);
const simulated = { bits: 0, bytes: 0, time: Date.now() };

function advance() {
  const now = Date.now();
  if (Math.floor(now / PERIOD_MS) % 10 === NUMBER % 10)
    simulated.bytes += (simulated.bits * (now - simulated.time)) / 8000;
  simulated.time = now;
}

const standIn = {
  /** @param {number | number[]} rate */
  set rate(rate) {
    advance();
    simulated.bits = [rate].flat()[0];
    console.log(simulated.time, NUMBER, simulated.bits);
  },
  get counters() {
    advance();
    return { up: { bytes: simulated.bytes }, down: { bytes: 0 } };
  },
};
// A thousand hosts share this machine's processors, so all but the leader look at their counters less often.
const every = setInterval;
Object.assign(globalThis, {
  setInterval: (/** @type {() => void} */ tick, /** @type {number} */ ms) => every(tick, NUMBER === 0 ? ms : 5 * ms),
});
const { args, member, tuple, bits, now } = weir;
Object.assign(globalThis, { weir: { args, member, tuple, bits, now, vif: () => standIn } });
