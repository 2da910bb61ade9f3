// Limits a VIF by day, and lifts the limit at night.
//
//     weir script night.js VIF RATE [FROM [UNTIL]]
//     weir script night.js /bulk 2mbit 23:00 06:30

const [path, rate, from = "23:00", until = "07:00"] = weir.args;
if (!rate) throw new Error("give a VIF and its rate by day, like /bulk 2mbit");
const vif = weir.vif(path) ?? weir.root.add(path);
const byDay = weir.bits(rate);

/** @param {string} time */
function minutes(time) {
  const parts = /^([01]?\d|2[0-3]):([0-5]\d)$/.exec(time);
  if (!parts) throw new Error(`${time} is no time of day; write it like 23:00`);
  return Number(parts[1]) * 60 + Number(parts[2]);
}
const [dusk, dawn] = [minutes(from), minutes(until)];

/** @type {boolean | undefined} */
let wasNight;
// It looks at the clock each time, since the machine may sleep and the clock may be set.
function follow() {
  const date = new Date();
  const now = date.getHours() * 60 + date.getMinutes();
  const isNight = dusk <= dawn ? dusk <= now && now < dawn : dusk <= now || now < dawn;
  // Each time, since the server may have been restarted.
  vif.rate = isNight ? null : byDay;
  if (isNight === wasNight) return;
  console.log(isNight ? `night: ${vif} has no limit` : `day: ${vif} has ${rate}`);
  wasNight = isNight;
}
follow();
setInterval(follow, 10_000);
