// What a script of `weir script` sees. Every call returns once its change is in force, and throws if it is refused.

/** Bits per second, or a text such as "5mbit". Null and Infinity are no limit. */
type Rate = number | string | null;
/** One value for both directions, or [up, down]. */
type Both<T> = T | [T, T];

/** The flags of `weir vif set`. Texts are as the flags take them, and null is `none`. */
interface Policy {
  rate?: Both<Rate>;
  up?: Rate;
  down?: Rate;
  min?: Both<Rate>;
  weight?: Both<number>;
  priority?: Both<number>;
  background?: Both<string | boolean | null>;
  block?: Both<string | boolean | null>;
  delay?: Both<string | null>;
  jitter?: Both<string | null>;
  loss?: Both<string | null>;
  reorder?: Both<string | null>;
  seed?: Both<number | string>;
  queue?: Both<string | null>;
  profile?: string | null;
  /** A file, relative to the script. */
  trace?: Both<string | null>;
  /** FILE[:KEY=VALUE,...], relative to the script. */
  viflet?: string | null;
  filter?: string | null;
  /** Null is no list, and an empty one allows nothing. */
  allow?: string[] | string | null;
  deny?: string[] | string | null;
  path?: "frames" | "sockets" | "inherit";
  match?: string | null;
  owner?: string | number;
}

/** IP bytes and 1500-byte packets, with those of the VIFs below. */
interface Lane {
  bytes: number;
  packets: number;
  drops: number;
  /** How long traffic has lately waited for its turn. */
  queue_delay_us: number;
  filter_counters: number[];
}

/** Each property is read from the server and written to it. Rates read as numbers, and lists as arrays. */
interface Vif extends Required<Policy> {
  /** Its path, such as "/bulk/apt". */
  readonly id: string;
  readonly name: string;
  readonly parent: Vif | null;
  readonly children: Vif[];
  /** `guests` and `flows` are those of this VIF itself. */
  readonly counters: { up: Lane; down: Lane; guests: number; flows: number };
  child(path: string): Vif | null;
  /** Makes a child, or changes the one of this name. */
  add(name: string, policy?: Policy): Vif;
  /** Changes all of these, or none. */
  set(policy: Policy): void;
  remove(): void;
  /** In this VIF and below it. */
  guests(): Guest[];
  flows(): OpenFlow[];
  /** Moves a guest, a process or one socket here, as `weir vif move` does. */
  attach(pid: number, fd?: number): void;
  /** Resets flows, as `weir flows kill` does, and gives their number. */
  kill(match?: string): number;
}

/** As it was when it was listed. */
interface Guest {
  readonly id: number;
  readonly name: string;
  readonly pid: number;
  readonly vif: Vif;
  move(vif: Vif | string): void;
}

interface Flow {
  /** Its guest's name. */
  readonly guest: string;
  readonly pid: number | null;
  readonly vif: Vif;
  readonly protocol: "tcp" | "udp" | "icmp";
  readonly local: { address: string; port: number };
  readonly remote: { address: string; port: number };
  /** Resets the flows of its VIF that have these ends, and gives their number. */
  kill(): number;
}

/** It may have ended by now. */
interface NewFlow extends Flow {
  /** The name by which the guest had looked its peer up. */
  readonly host: string | null;
  readonly inbound: boolean;
}

interface OpenFlow extends Flow {
  readonly state: "connecting" | "open" | "half-closed" | "closing";
  readonly path: "frames" | "sockets";
  /** Payload. */
  readonly up_bytes: number;
  readonly down_bytes: number;
}

/** Each script that has given it a value is a member. Values are JSON. */
interface Tuple<T> {
  readonly name: string;
  /** This script's own. Undefined leaves the tuple. */
  value: T | undefined;
  /** The number of members. */
  readonly size: number;
  /** The oldest member, which can serve as a leader. */
  readonly first: string | null;
  /** False while etcd is out of reach. All else then stays as it last was. */
  readonly connected: boolean;
  /** This script sees every change up to this revision. */
  readonly revision: number;
  /** The revision at which its own value was stored, or null while that is on its way. */
  readonly written: number | null;
  get(member: string | null): T | undefined;
  /** By member, oldest first. */
  entries(): Map<string, T>;
  values(): T[];
  /** Several changes may come as one. It returns a function that stops the calls. */
  onChange(callback: (tuple: Tuple<T>) => void): () => void;
}

declare const weir: {
  /** The words after the script's name. */
  readonly args: string[];
  /** This script's name in tuples. */
  readonly member: string;
  /** The VIF that --vif names. Guests, flows and events are those of this VIF and below it. */
  readonly root: Vif;
  /** A relative path starts at `root`. */
  vif(path: string): Vif | null;
  guests(): Guest[];
  flows(): OpenFlow[];
  /** Each returns a function that stops the calls. */
  on(event: "guest" | "guest_end", callback: (guest: Guest) => void): () => void;
  on(event: "flow", callback: (flow: NewFlow) => void): () => void;
  tuple<T = unknown>(name: string): Tuple<T>;
  /** "5mbit" is 5000000, and "none" is Infinity. */
  bits(rate: string): number;
  /** Milliseconds on a clock that never goes back. */
  now(): number;
  exit(status?: number): never;
};

/** `log` and `info` go to standard output, and the others to standard error. */
declare const console: Record<"log" | "info" | "warn" | "error", (...values: unknown[]) => void>;
declare function setTimeout<A extends unknown[]>(callback: (...rest: A) => void, ms?: number, ...rest: A): number;
declare function setInterval<A extends unknown[]>(callback: (...rest: A) => void, ms?: number, ...rest: A): number;
declare function clearTimeout(id: number | undefined): void;
declare function clearInterval(id: number | undefined): void;
