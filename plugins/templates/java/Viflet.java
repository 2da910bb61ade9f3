import org.teavm.interop.Export;
import weir.Weir;

/** A plain queue for each direction, which drops what comes when it holds {@code limit} packets. */
public final class Viflet {
    private static Weir.Fifo[] queues;

    @Export(name = "start")
    public static void start() {
        int limit = Weir.number("limit", 1000, 1, 32767);
        queues = new Weir.Fifo[] {new Weir.Fifo(limit), new Weir.Fifo(limit)};
    }

    @Export(name = "enqueue")
    public static void enqueue(int packet, int direction) {
        if (!queues[direction].push(packet)) Weir.drop(packet);
    }

    @Export(name = "dequeue")
    public static int dequeue(int direction) {
        return queues[direction].pop();
    }
}
