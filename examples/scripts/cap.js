// Gives a VIF so much data a day, both ways together. After that it is blocked, or slow, until midnight.
// It counts from its own start, so a script that is started again gives a new allowance.
//
//     weir script cap.js VIF SIZE [RATE]
//     weir script cap.js /kids 2GB 256kbit

const [path, size = "", slow] = weir.args;
const parts = /^(\d+(?:\.\d+)?) ?([kMGT])B$/i.exec(size);
if (!parts) throw new Error("give a VIF and a day's data, like /kids 500MB");
const allowance = Number(parts[1]) * 1000 ** ("KMGT".indexOf(parts[2].toUpperCase()) + 1);

// The script owns this VIF's block, or with RATE its rate. Put other limits above it or below.
const vif = weir.vif(path) ?? weir.root.add(path);
/** @type {Policy[]} */
const [spent, fresh] = slow ? [{ rate: weir.bits(slow) }, { rate: null }] : [{ block: "refuse" }, { block: null }];

const total = () => {
  const { up, down } = vif.counters;
  return up.bytes + down.bytes;
};
let [day, start, isSpent] = ["", 0, false];

function count() {
  const today = new Date().toDateString();
  if (today !== day) {
    [day, start, isSpent] = [today, total(), false];
    vif.set(fresh);
    console.log(`${vif} has ${size} for today`);
  }
  if (!isSpent && total() - start >= allowance) {
    isSpent = true;
    vif.set(spent);
    console.log(`${vif} has used its ${size}`);
  }
}
count();
setInterval(count, 200);
