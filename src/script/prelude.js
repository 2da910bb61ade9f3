// The objects that a script sees, built on the calls of `host.rs`. `weir.d.ts` describes them.
// It returns the functions that the engine steps the script with.

// oxlint-disable-next-line no-unused-expressions -- It is this file's value.
/** @param {(call: string) => string} host */ (host) => {
  "use strict";
  const { parse, stringify } = JSON;
  /** @type {(call: unknown) => any} */
  const call = (call) => parse(host(stringify(call)));
  /** @type {(request: string, fields?: object) => any} */
  const ask = (request, fields) => call({ ask: { request, ...fields } });
  /** @type {{args: string[], member: string, properties: string[]}} */
  const { args, member, properties } = call("surroundings");

  /** @type {<T>(callback: T) => T} */
  const mustBeCallable = (callback) => {
    if (typeof callback !== "function") throw new TypeError("a callback must be a function");
    return callback;
  };

  // Properties.

  const RATES = ["rate", "up", "down", "min"];
  const NUMBERS = ["weight", "priority"];
  const LISTS = ["allow", "deny"];
  /** @type {Record<string, string>} */
  const WHEN_TRUE = { block: "hold", background: "15ms" };

  /** As its flag would have it. @type {(name: string, value: unknown) => string} */
  const toText = (name, value) => {
    if (value === null || value === false) return name === "allow" ? "all" : "none";
    if (value === true && name in WHEN_TRUE) return WHEN_TRUE[name];
    if (Array.isArray(value))
      return LISTS.includes(name) ? value.join("\n") : value.map((one) => toText(name, one)).join(",");
    if (typeof value === "number" && RATES.includes(name)) {
      if (!(value >= 0)) throw new RangeError(`${name}: ${value} is no rate; give bits per second, or null`);
      if (value === Infinity || (value === 0 && name === "min")) return "none";
      // A share that was worked out may be below the lowest rate.
      return `${Math.max(Math.round(value), 1000)}bit`;
    }
    if (typeof value === "number" || typeof value === "string") return String(value);
    throw new TypeError(`${name}: give a text as for --${name}, a number or null`);
  };

  /** @type {(name: string, text: string) => unknown} */
  const fromText = (name, text) => {
    if (LISTS.includes(name)) return text === "all" ? null : text === "none" ? [] : text.split("\n");
    if (!RATES.includes(name) && !NUMBERS.includes(name)) return text === "none" ? null : text;
    const values = text.split(",").map((one) => (RATES.includes(name) ? call({ bits: one }) : Number(one)));
    return values.length === 1 ? values[0] : values;
  };

  /** @type {(path: string, policy: object, makes: boolean) => string} */
  const write = (path, policy, makes) => {
    if (typeof policy !== "object") throw new TypeError("a policy is an object, like {rate: '2mbit'}");
    const texts = Object.entries(policy).map(([name, value]) => [name, toText(name, value)]);
    return call({ write: [path, Object.fromEntries(texts), makes] });
  };

  // The tree.

  /** Without the name of a private server. @type {(path: string) => string} */
  const plain = (path) => path.slice(path.indexOf("/"));
  /** @type {(target: Vif | string) => string} */
  const pathOf = (target) => (target instanceof Vif ? target.id : plain(String(target)));
  /** @type {(path: string, name: string) => string} */
  const below = (path, name) => `${path === "/" ? "" : path}/${name}`;
  /** @type {(path: string, here: string) => Vif | null} */
  const find = (path, here) => {
    const found = call({ find: [String(path), here] });
    return found === null ? null : new Vif(found);
  };

  class Vif {
    /** @type {string} */
    id;
    /** @param {string} id */
    constructor(id) {
      this.id = id;
      Object.freeze(this);
    }
    get name() {
      return this.id.slice(this.id.lastIndexOf("/") + 1);
    }
    /** @returns {Vif | null} */
    get parent() {
      return this.id === "/" ? null : new Vif(this.id.slice(0, this.id.lastIndexOf("/")) || "/");
    }
    get children() {
      /** @type {string[]} */
      const names = ask("describe", { path: this.id, children: true }).children;
      return names.map((name) => new Vif(below(this.id, name)));
    }
    get counters() {
      const { up, down, guests, flows } = ask("describe", { path: this.id }).vif;
      /** @type {(lane: Record<string, unknown>) => object} */
      const pick = ({ bytes, packets, drops, queue_delay_us, filter_counters }) => ({
        bytes,
        packets,
        drops,
        queue_delay_us,
        filter_counters,
      });
      return { up: pick(up), down: pick(down), guests, flows };
    }
    /** @param {string} path */
    child(path) {
      return find(path, this.id);
    }
    /** @param {string} name @param {object} policy */
    add(name, policy = {}) {
      return new Vif(write(below(this.id, name), policy, true));
    }
    /** @param {object} policy */
    set(policy) {
      write(this.id, policy, false);
    }
    remove() {
      ask("remove_vif", { path: this.id });
    }
    guests() {
      /** @type {Guest[]} */
      const all = ask("status").guests.map(guestOf);
      return all.filter((guest) => below(guest.vif.id, "").startsWith(below(this.id, "")));
    }
    flows() {
      return ask("flows", { path: this.id }).map(flowOf);
    }
    /** @param {number} pid @param {number} [fd] */
    attach(pid, fd) {
      ask("move", { pid, fd, path: this.id });
    }
    /** @param {string} [match] */
    kill(match) {
      return ask("kill", { path: this.id, match });
    }
    toString() {
      return this.id;
    }
    toJSON() {
      return this.id;
    }
  }
  // A misspelt property gets here, and is refused by its name.
  Object.setPrototypeOf(Vif.prototype, new Proxy({}, { set: (_, name, value, vif) => !vif.set({ [name]: value }) }));
  for (const name of properties) {
    Object.defineProperty(Vif.prototype, name, {
      get() {
        return fromText(name, call({ read: [this.id, name] }));
      },
      set(value) {
        this.set({ [name]: value });
      },
    });
  }

  class Guest {
    /** @param {{id: number, name: string, pid: number, vif: string}} guest */
    constructor({ id, name, pid, vif }) {
      this.id = id;
      this.name = name;
      this.pid = pid;
      this.vif = new Vif(plain(vif));
      Object.freeze(this);
    }
    /** @param {Vif | string} vif */
    move(vif) {
      new Vif(pathOf(vif)).attach(this.pid);
    }
  }
  /** @type {(guest: any) => Guest} */
  const guestOf = (guest) => new Guest(guest);

  /** @type {(end: string) => {address: string, port: number}} */
  const endOf = (end) => {
    const colon = end.lastIndexOf(":");
    return { address: end.slice(0, colon).replace(/^\[|(%\d+)?\]$/g, ""), port: Number(end.slice(colon + 1)) };
  };
  /** @type {(flow: any) => object} */
  const flowOf = (flow) => {
    const [vif, local, remote] = [new Vif(plain(flow.vif)), endOf(flow.local), endOf(flow.remote)];
    const ends = `host ${remote.address} and port ${local.port} and port ${remote.port}`;
    const kill = () =>
      vif.kill(
        flow.protocol === "icmp" ? `not tcp and not udp and host ${remote.address}` : `${flow.protocol} and ${ends}`,
      );
    return Object.freeze({ ...flow, vif, local, remote, kill });
  };

  // Callbacks.

  /** What is due, each to be run within the cap by itself. @type {(() => unknown)[]} */
  const due = [];
  /** By kind of event, or by a tuple's name after a slash. @type {Map<string, Set<Function>>} */
  const listeners = new Map();
  /** @type {Map<number, {time: number, period: number | null, run: () => unknown}>} */
  const timers = new Map();
  let lastTimer = 0;

  /** @type {(kind: string, callback: Function) => () => void} */
  const listen = (kind, callback) => {
    const callbacks = listeners.get(kind) ?? new Set();
    listeners.set(kind, callbacks.add(mustBeCallable(callback)));
    return () => void callbacks.delete(callback);
  };
  /** @type {(kind: string, make: () => unknown) => void} */
  const tell = (kind, make) => {
    const callbacks = listeners.get(kind);
    for (const callback of callbacks ?? []) due.push(() => callbacks?.has(callback) && callback(make()));
  };
  /** @type {(repeats: boolean) => (callback: Function, delay?: number, ...rest: unknown[]) => number} */
  const timer =
    (repeats) =>
    (callback, delay, ...rest) => {
      const wait = Math.max(Number(delay ?? 0), 1);
      if (Number.isNaN(wait)) throw new TypeError("a timer takes a number of milliseconds");
      const run = mustBeCallable(callback).bind(undefined, ...rest);
      timers.set(++lastTimer, { time: call("now") + wait, period: repeats ? wait : null, run });
      return lastTimer;
    };
  /** @type {(id: number) => void} */
  const clear = (id) => void timers.delete(id);

  class Tuple {
    /** @param {string} name */
    constructor(name) {
      /** @type {string} */
      this.name = String(name);
      this.#call("written");
      Object.freeze(this);
    }
    /** @param {unknown} what */
    #call(what) {
      return call({ tuple: [this.name, what] });
    }
    get value() {
      return this.get(member);
    }
    set value(value) {
      this.#call({ set: stringify(value) ?? null });
    }
    /** @param {string | null} member */
    get(member) {
      return this.#call({ get: member ?? "" })[0];
    }
    entries() {
      return new Map(this.#call("entries"));
    }
    values() {
      return [...this.entries().values()];
    }
    /** @param {Function} callback */
    onChange(callback) {
      this.#call("connected");
      return listen(`/${this.name}`, callback);
    }
  }
  for (const name of ["size", "first", "connected", "revision", "written"]) {
    Object.defineProperty(Tuple.prototype, name, {
      get() {
        return call({ tuple: [this.name, name] });
      },
    });
  }

  /** @type {Record<string, (details: unknown) => unknown>} */
  const EVENTS = { guest: guestOf, guest_end: guestOf, flow: flowOf };
  const root = () => new Vif(call("top"));
  const weir = Object.freeze({
    args,
    member,
    get root() {
      return root();
    },
    /** @param {string} path */
    vif: (path) => find(path, call("top")),
    guests: () => root().guests(),
    flows: () => root().flows(),
    /** @param {string} kind @param {Function} callback */
    on(kind, callback) {
      if (!Object.hasOwn(EVENTS, kind))
        throw new TypeError(`there is no event ${kind}; choose from ${Object.keys(EVENTS).join(", ")}`);
      call("listen");
      return listen(kind, callback);
    },
    /** @param {string} name */
    tuple: (name) => new Tuple(name),
    /** @param {string} rate */
    bits: (rate) => call({ bits: String(rate) }) ?? Infinity,
    now: () => call("now"),
    exit: (status = 0) => call({ exit: status }),
  });

  /** @type {(value: unknown) => string} */
  const show = (value) => {
    try {
      return typeof value !== "object" || value instanceof Error || value instanceof Vif
        ? String(value)
        : stringify(value instanceof Map || value instanceof Set ? [...value] : value);
    } catch {
      return String(value);
    }
  };
  /** @type {(stream: string) => (...values: unknown[]) => void} */
  const printer =
    (stream) =>
    (...values) =>
      void call({ [stream]: values.map(show).join(" ").toWellFormed() });
  const console = { log: printer("print"), info: printer("print"), warn: printer("warn"), error: printer("warn") };
  Object.assign(globalThis, {
    weir,
    console,
    setTimeout: timer(false),
    setInterval: timer(true),
    clearTimeout: clear,
    clearInterval: clear,
  });

  /** Notes what the news and the time have made due. Gives the number of callbacks that wait. */
  const gather = (/** @type {string} */ news) => {
    const now = call("now");
    const { events, tuples } = parse(news);
    for (const [[kind, details]] of events.map(Object.entries)) tell(kind, () => EVENTS[kind](details));
    for (const name of tuples) tell(`/${name}`, () => new Tuple(name));
    for (const [id, timer] of [...timers]
      .filter(([, { time }]) => time <= now)
      .sort(([, a], [, b]) => a.time - b.time)) {
      due.push(() => {
        if (!timers.has(id)) return;
        if (timer.period === null) timers.delete(id);
        else timer.time = Math.max(timer.time + timer.period, now + timer.period / 2);
        timer.run();
      });
    }
    return due.length;
  };
  let hasRun = false;
  const follow = (/** @type {Promise<unknown>} */ module) => void module.then(() => (hasRun = true));
  const runOne = () => void due.shift()?.();
  /** The milliseconds until a timer is due. It is undefined if nothing can ever happen. */
  const patience = () => {
    const now = call("now");
    let wait = 60_000;
    for (const { time } of timers.values()) wait = Math.min(wait, Math.max(Math.ceil(time - now), 0));
    if (timers.size > 0 || [...listeners.values()].some((callbacks) => callbacks.size > 0)) return wait;
    if (!hasRun) throw new Error("the script awaits something that no timer or listener is left to bring");
    return undefined;
  };
  return { follow, gather, runOne, patience };
};
