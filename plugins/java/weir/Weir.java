// SPDX-License-Identifier: MIT OR Apache-2.0
package weir;

import org.teavm.backend.wasm.runtime.WasmSupport;
import org.teavm.interop.Address;
import org.teavm.interop.Export;
import org.teavm.interop.Import;
import org.teavm.interop.Unmanaged;
import org.teavm.runtime.Mutator;

/**
 * Netweir's plug-in interface, version 1, for TeaVM; docs/plugin-interface.md is its reference.
 *
 * <p>A plug-in is a class with static methods marked {@code @Export(name = ...)}. Packets and connections are
 * numbers, and zero is "none". Allocate in {@code start} rather than for each packet: the collector's time counts
 * against the call in which it runs.
 */
public final class Weir {
    public static final int UP = 0, DOWN = 1;
    public static final int ACCEPTED = 1, CONNECTED = 2, ENDED = 3, DRAINED = 4, CLOSED = 5, FAILED = 6;
    public static final int ICMP = 1, TCP = 6, UDP = 17, ICMPV6 = 58;
    /** The size of an address. */
    public static final int ADDRESS = 20;

    private Weir() {}

    /**
     * In place of TeaVM's {@code _start}, which takes the first argument for granted: with none, it makes an array of
     * length -1, and the first collection then loses its way through the heap.
     */
    @Export(name = "_initialize")
    public static void initialize() {
        WasmSupport.runWithArgs(new String[0]);
    }

    /**
     * Runs before {@code start}. TeaVM writes the number of static references in 8 bytes, but its collector skips 4:
     * it takes the upper half for a null entry, misses the last one, and frees what that field refers to.
     */
    public static void main(String[] arguments) {
        Address roots = Mutator.getStaticGCRoots();
        if (roots.add(4).getInt() == 0) roots.putInt(roots.getInt() + 1);
    }

    @Export(name = "weir_interface_1")
    public static void marker() {}

    // For any plug-in.

    /** In nanoseconds. */
    @Import(module = "weir", name = "now") @Unmanaged
    public static native long now();

    @Import(module = "weir", name = "set_timer") @Unmanaged
    public static native void setTimer(int id, long time);

    @Import(module = "weir", name = "count") @Unmanaged
    public static native void count(int counter, long amount);

    @Import(module = "weir", name = "matches") @Unmanaged
    public static native boolean matches(int packet, int classifier);

    @Import(module = "weir", name = "size") @Unmanaged
    public static native int size(int packet);

    @Import(module = "weir", name = "resize") @Unmanaged
    public static native void resize(int packet, int size);

    @Import(module = "weir", name = "seal") @Unmanaged
    public static native void seal(int packet);

    @Import(module = "weir", name = "copy") @Unmanaged
    public static native int copy(int packet);

    @Import(module = "weir", name = "answer") @Unmanaged
    public static native int answer(int packet, int size);

    @Import(module = "weir", name = "drop") @Unmanaged
    public static native void drop(int packet);

    /** The nth value of a key, counted from 0, or null. */
    public static String setting(String key, int nth) {
        byte[] name = encode(key);
        int size = setting(Address.ofData(name), name.length, nth, Address.ofData(name), 0);
        if (size < 0) return null;
        byte[] value = new byte[size];
        setting(Address.ofData(name), name.length, nth, Address.ofData(value), size);
        return decode(value);
    }

    /** A setting that may be given once, as a number from {@code least} to {@code most}. */
    public static int number(String key, int usual, int least, int most) {
        String value = setting(key, 0);
        if (setting(key, 1) != null) fail(key + " is given twice; give it once");
        return value == null ? usual : parseNumber(key, value, least, most);
    }

    /** Reads a value of a setting as a number from {@code least}, which is not negative, to {@code most}. */
    public static int parseNumber(String key, String value, int least, int most) {
        long number = value.isEmpty() ? -1 : 0;
        for (int i = 0; i < value.length() && number >= 0 && number <= most; i++) {
            int digit = value.charAt(i) - '0';
            number = digit >= 0 && digit <= 9 ? number * 10 + digit : -1;
        }
        if (number < least || number > most) {
            fail("cannot use " + key + "=" + value + "; give a whole number from " + least + " to " + most);
        }
        return (int) number;
    }

    public static void log(String text) {
        byte[] bytes = encode(text);
        log(Address.ofData(bytes), bytes.length);
    }

    /** Ends the plug-in, and so does not return. */
    public static void fail(String reason) {
        byte[] bytes = encode(reason);
        fail(Address.ofData(bytes), bytes.length);
    }

    public static int counter(String name) {
        byte[] bytes = encode(name);
        return counter(Address.ofData(bytes), bytes.length);
    }

    public static int classifier(String match) {
        byte[] bytes = encode(match);
        return classifier(Address.ofData(bytes), bytes.length);
    }

    /** Reads {@code 192.0.2.2:9000} or {@code [2001:db8::2]:9000}; null if it is neither. */
    public static byte[] parseAddress(String text) {
        byte[] bytes = encode(text), address = new byte[ADDRESS];
        return parseAddress(Address.ofData(bytes), bytes.length, Address.ofData(address)) ? address : null;
    }

    /** The Internet checksum of the first {@code size} bytes. */
    public static int checksum(byte[] bytes, int size) {
        return checksum(first(bytes, size), size);
    }

    /** Fills {@code out} from an offset in the packet, as far as that goes, and returns how many bytes it got. */
    public static int read(int packet, int offset, byte[] out) {
        return read(packet, offset, Address.ofData(out), out.length);
    }

    /** Copies the first {@code size} bytes to an offset in the packet, where they must fit. */
    public static void write(int packet, int offset, byte[] bytes, int size) {
        write(packet, offset, first(bytes, size), size);
    }

    // For services.

    @Import(module = "weir", name = "send") @Unmanaged
    public static native void send(int packet);

    @Import(module = "weir", name = "create") @Unmanaged
    public static native int create(int size);

    @Import(module = "weir", name = "send_on") @Unmanaged
    public static native void sendOn(int packet, int connection);

    @Import(module = "weir", name = "finish") @Unmanaged
    public static native void finish(int connection);

    @Import(module = "weir", name = "abort") @Unmanaged
    public static native void abort(int connection);

    @Import(module = "weir", name = "defer") @Unmanaged
    public static native boolean defer(int packet);

    public static void sendTo(int packet, byte[] address) {
        sendTo(packet, first(address, ADDRESS));
    }

    public static int connect(byte[] address) {
        return connect(first(address, ADDRESS));
    }

    /** What the host knows of a packet. Make one, and use it for every packet. */
    public static final class Info {
        private final byte[] bytes = new byte[64];

        /** Makes this describe another packet. */
        public Info describe(int packet) {
            Weir.describe(packet, at(0));
            return this;
        }

        public byte[] source() { return address(0); }
        public byte[] destination() { return address(20); }
        public int sourcePort() { return at(16).getChar(); }
        public int destinationPort() { return at(36).getChar(); }
        /** When it came. */
        public long time() { return at(40).getLong(); }
        /** Of its protocol, addresses and ports. */
        public int hash() { return at(48).getInt(); }
        public int size() { return at(52).getInt(); }
        /** Where its TCP, UDP or ICMP header starts. */
        public int transport() { return at(56).getChar(); }
        /** Where its payload starts. */
        public int payload() { return at(58).getChar(); }
        public int protocol() { return bytes[60] & 0xff; }
        public int version() { return bytes[61]; }
        public int direction() { return bytes[62]; }
        public int tos() { return bytes[63] & 0xff; }

        private Address at(int offset) {
            return Address.ofData(bytes).add(offset);
        }

        private byte[] address(int offset) {
            byte[] address = new byte[ADDRESS];
            for (int i = 0; i < ADDRESS; i++) address[i] = bytes[offset + i];
            return address;
        }
    }

    /** A queue of packets with a fixed capacity. */
    public static final class Fifo {
        private final int[] packets;
        private int first, length;

        public Fifo(int capacity) {
            packets = new int[capacity];
        }

        public int length() {
            return length;
        }

        /** False if it is full: the caller then still holds the packet. */
        public boolean push(int packet) {
            if (length == packets.length) return false;
            int at = first + length++;
            packets[at < packets.length ? at : at - packets.length] = packet;
            return true;
        }

        /** Zero if it is empty. */
        public int pop() {
            if (length == 0) return 0;
            int packet = packets[first++];
            if (first == packets.length) first = 0;
            length--;
            return packet;
        }
    }

    // The collector moves arrays, so nothing may allocate between taking an address and using it.
    private static Address first(byte[] bytes, int size) {
        if (size < 0 || size > bytes.length) fail("an array is shorter than the size given for it");
        return Address.ofData(bytes);
    }

    // The library's character sets would double the size of a module.
    private static byte[] encode(String text) {
        byte[] room = new byte[3 * text.length()];
        int size = 0;
        for (int i = 0; i < text.length(); i++) {
            int point = text.codePointAt(i);
            if (point > 0xffff) i++;
            int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point <= 0xffff ? 2 : 3;
            room[size++] = (byte) (more == 0 ? point : 0xff80 >> more | point >> 6 * more);
            while (more-- > 0) room[size++] = (byte) (0x80 | point >> 6 * more & 0x3f);
        }
        byte[] bytes = new byte[size];
        for (int i = 0; i < size; i++) bytes[i] = room[i];
        return bytes;
    }

    private static String decode(byte[] bytes) {
        StringBuilder text = new StringBuilder();
        for (int i = 0; i < bytes.length;) {
            int point = bytes[i++] & 0xff;
            int more = point < 0x80 ? 0 : point < 0xe0 ? 1 : point < 0xf0 ? 2 : 3;
            if (more > 0) point &= 0x3f >> more;
            while (more-- > 0) point = point << 6 | bytes[i++] & 0x3f;
            text.appendCodePoint(point);
        }
        return text.toString();
    }

    @Import(module = "weir", name = "setting") @Unmanaged
    private static native int setting(Address key, int keySize, int nth, Address out, int room);

    @Import(module = "weir", name = "log") @Unmanaged
    private static native void log(Address text, int size);

    @Import(module = "weir", name = "fail") @Unmanaged
    private static native void fail(Address text, int size);

    @Import(module = "weir", name = "counter") @Unmanaged
    private static native int counter(Address name, int size);

    @Import(module = "weir", name = "checksum") @Unmanaged
    private static native int checksum(Address bytes, int size);

    @Import(module = "weir", name = "classifier") @Unmanaged
    private static native int classifier(Address text, int size);

    @Import(module = "weir", name = "parse_address") @Unmanaged
    private static native boolean parseAddress(Address text, int size, Address out);

    @Import(module = "weir", name = "describe") @Unmanaged
    private static native void describe(int packet, Address out);

    @Import(module = "weir", name = "read") @Unmanaged
    private static native int read(int packet, int offset, Address out, int size);

    @Import(module = "weir", name = "write") @Unmanaged
    private static native void write(int packet, int offset, Address bytes, int size);

    @Import(module = "weir", name = "send_to") @Unmanaged
    private static native void sendTo(int packet, Address address);

    @Import(module = "weir", name = "connect") @Unmanaged
    private static native int connect(Address address);
}
