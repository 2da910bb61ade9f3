// node relay.js PORT ADDRESS PORT: joins one client to a server.
const net = require("net");
const [own, host, port] = process.argv.slice(2);

const listener = net.createServer((client) => {
  listener.close();
  client.pipe(net.connect(Number(port), host)).pipe(client);
});
listener.listen(Number(own), "0.0.0.0", () => console.log("ready"));
