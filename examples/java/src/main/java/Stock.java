import java.io.FileOutputStream;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import mqrun.Worker;

/** Books each order in a file. */
public final class Stock {
    record Order(String order, String item, int count) {}

    private Stock() {}

    public static void main(String[] args) throws Exception {
        OutputStream bookings = new FileOutputStream(System.getenv().getOrDefault("STOCK_DB", "stock.db"), true);
        new Worker().onClose(bookings::close).serve(message -> {
            Order order = message.json(Order.class);
            bookings.write((order + "\n").getBytes(StandardCharsets.UTF_8));
            message.log("booked " + order.order());
        });
    }
}
