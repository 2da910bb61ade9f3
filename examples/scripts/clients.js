// Gives each client of the servers in a VIF an equal share of a rate, however many connections it opens.
//
//     weir script clients.js VIF RATE
//     weir script clients.js /web 20mbit

const [path, rate] = weir.args;
if (!rate) throw new Error("give a VIF and its rate, like /web 20mbit");
const vif = weir.vif(path) ?? weir.root.add(path);

/** Further clients share one part, so that a crowd cannot fill the tree. */
const MOST_CLIENTS = 1000;
const PREFIX = "client-";
/** An earlier run may have left some. */
const clients = new Map(vif.children.filter(({ name }) => name.startsWith(PREFIX)).map((child) => [child.name, child]));

// Siblings of equal weight share equally, and what one does not use goes to the others.
weir.on("flow", ({ inbound, remote, vif: place }) => {
  const name = PREFIX + remote.address.replaceAll(":", "_");
  if (!inbound || place.id !== vif.id || clients.has(name) || clients.size >= MOST_CLIENTS) return;
  clients.set(name, vif.add(name, { match: `host ${remote.address}` }));
  console.log(`${remote.address} has a share`);
});

setInterval(() => {
  for (const [name, client] of clients) {
    if (client.counters.flows > 0) continue;
    client.remove();
    clients.delete(name);
  }
}, 30_000);
vif.rate = rate;
