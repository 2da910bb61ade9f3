// SPDX-License-Identifier: MIT OR Apache-2.0
package weir;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/**
 * The last step of a build, on an ordinary JVM: {@code java weir.Exports IN.wasm OUT.wasm}.
 *
 * <p>TeaVM exports a {@code start} of its own, after the plug-in's. A module with both is not valid, and in one with
 * only TeaVM's the host would call the wrong function. This removes it, the {@code _start} that
 * {@link Weir#initialize} replaces, and the helpers that are for JavaScript.
 */
public final class Exports {
    private static final int HEADER = 8, EXPORT_SECTION = 7;

    private record Export(String name, byte kind, int index) {}

    public static void main(String[] files) throws IOException {
        ByteBuffer in = ByteBuffer.wrap(Files.readAllBytes(Path.of(files[0])));
        ByteArrayOutputStream out = new ByteArrayOutputStream();
        out.write(take(in, HEADER));
        while (in.hasRemaining()) {
            byte id = in.get();
            byte[] section = take(in, number(in));
            out.write(id);
            put(out, id == EXPORT_SECTION ? trim(ByteBuffer.wrap(section)) : section);
        }
        Files.write(Path.of(files[1]), out.toByteArray());
    }

    private static byte[] trim(ByteBuffer in) {
        List<Export> exports = new ArrayList<>();
        for (int left = number(in); left > 0; left--) {
            exports.add(new Export(new String(take(in, number(in)), StandardCharsets.UTF_8), in.get(), number(in)));
        }
        int lastStart = exports.stream().map(Export::name).toList().lastIndexOf("start");
        if (lastStart >= 0) exports.remove(lastStart);
        exports.removeIf(export -> export.name().startsWith("teavm_") || export.name().equals("_start"));

        ByteArrayOutputStream out = new ByteArrayOutputStream();
        put(out, exports.size());
        for (Export export : exports) {
            put(out, export.name().getBytes(StandardCharsets.UTF_8));
            out.write(export.kind());
            put(out, export.index());
        }
        return out.toByteArray();
    }

    private static byte[] take(ByteBuffer in, int size) {
        byte[] bytes = new byte[size];
        in.get(bytes);
        return bytes;
    }

    // Numbers are in LEB128.
    private static int number(ByteBuffer in) {
        byte low = in.get();
        return low >= 0 ? low : low & 0x7f | number(in) << 7;
    }

    private static void put(ByteArrayOutputStream out, int number) {
        for (; number > 0x7f; number >>>= 7) out.write(number | 0x80);
        out.write(number);
    }

    private static void put(ByteArrayOutputStream out, byte[] bytes) {
        put(out, bytes.length);
        out.writeBytes(bytes);
    }
}
