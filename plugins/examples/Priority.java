import org.teavm.interop.Export;
import weir.Weir;

/**
 * Strict priority by port. Each {@code port=N} is a class, earlier ones go first, and all else goes last.
 * {@code limit=N} is the room of each class in each direction.
 */
public final class Priority {
    /** The host ends a plug-in that holds more than 4096 packets, and the one that is coming counts. */
    private static final int MOST_PACKETS = 4095;

    private static int[] ports;
    /** By direction, then by class. */
    private static Weir.Fifo[][] queues;
    private static Weir.Info info;
    private static int urgent, other, dropped;

    @Export(name = "start")
    public static void start() {
        int count = 0;
        while (Weir.setting("port", count) != null) count++;
        if (count == 0) Weir.log("nothing is urgent, so this is a plain queue; give port=N");
        ports = new int[count];
        for (int i = 0; i < count; i++) ports[i] = Weir.parseNumber("port", Weir.setting("port", i), 1, 65535);

        int most = MOST_PACKETS / (2 * (count + 1));
        int limit = Weir.number("limit", Math.min(256, most), 1, most);
        queues = new Weir.Fifo[2][];
        for (int direction = 0; direction < 2; direction++) {
            queues[direction] = new Weir.Fifo[count + 1];
            for (int rank = 0; rank <= count; rank++) queues[direction][rank] = new Weir.Fifo(limit);
        }
        info = new Weir.Info();
        urgent = Weir.counter("urgent");
        other = Weir.counter("other");
        dropped = Weir.counter("dropped");
    }

    @Export(name = "enqueue")
    public static void enqueue(int packet, int direction) {
        int rank = rank(packet);
        if (queues[direction][rank].push(packet)) {
            Weir.count(rank < ports.length ? urgent : other, 1);
        } else {
            Weir.drop(packet);
            Weir.count(dropped, 1);
        }
    }

    @Export(name = "dequeue")
    public static int dequeue(int direction) {
        for (Weir.Fifo queue : queues[direction]) {
            if (queue.length() > 0) return queue.pop();
        }
        return 0;
    }

    private static int rank(int packet) {
        info.describe(packet);
        if (info.protocol() != Weir.TCP && info.protocol() != Weir.UDP) return ports.length;
        int rank = 0, source = info.sourcePort(), destination = info.destinationPort();
        while (rank < ports.length && ports[rank] != source && ports[rank] != destination) rank++;
        return rank;
    }
}
